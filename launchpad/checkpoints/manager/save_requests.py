"""The leader's side of the protocol in which all ranks agree on the step of a requested save."""

import time
from typing import Any

_OFFER_TIMEOUT_S = 10


class SaveRequests:
    def __init__(self) -> None:
        self._request_id = 0
        self._rank_count = 0
        self._offers: dict[int, tuple[int, int]] = {}  # (training call, step) by rank
        self._deadline = 0.0
        self._agreed_steps: dict[int, int | None] = {}

    def open_request(self, rank_count: int) -> dict[str, Any]:
        if self._request_id in self._agreed_steps or not self._request_id:
            self._request_id += 1
            self._rank_count, self._offers = rank_count, {}
            self._deadline = time.monotonic() + _OFFER_TIMEOUT_S
        return {"kind": "checkpoint-request", "request": self._request_id}

    def cancel_request(self) -> None:
        self._agreed_steps.setdefault(self._request_id, None)

    def record_offer(self, rank: int, message: dict[str, Any]) -> None:
        if message["request"] == self._request_id and self._request_id not in self._agreed_steps:
            self._offers[rank] = (message["call"], message["step"])
            if len(self._offers) == self._rank_count:
                first, last = min(self._offers.values()), max(self._offers.values())
                self._agreed_steps[self._request_id] = last[1] if first[0] == last[0] else None

    def get_reply(self, request_id: int) -> dict[str, Any]:
        """Every rank gets the same step, or none does: a save by only some would deadlock."""
        if time.monotonic() > self._deadline:
            self.cancel_request()
        if request_id not in self._agreed_steps:
            return {"waiting": True}
        return {"step": self._agreed_steps[request_id]}
