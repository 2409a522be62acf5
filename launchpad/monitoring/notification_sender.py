"""Sends notifications through apprise. The URLs are secrets, and are never printed."""

import inspect
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from launchpad.errors import LaunchpadError

if TYPE_CHECKING:
    from launchpad.monitoring.notification import Notification


@dataclass
class _Delivery:
    name: str
    thread: threading.Thread | None = None
    was_accepted: bool = False


class NotificationSender:
    def __init__(self, urls: Sequence[str]) -> None:
        try:
            import apprise
        except ImportError:
            raise LaunchpadError(
                "notifications need apprise, which is not installed beside launchpad",
                fix="pip install apprise, or disable notifications: --notify none",
            ) from None
        logging.getLogger("apprise").disabled = True  # its log messages contain parts of URLs
        self._services: dict[str, Any] = {}
        self._deliveries: list[_Delivery] = []
        # By default, either setting makes apprise use a thread pool, which Python joins at exit.
        settings: dict[str, Any] = {"async_mode": False}
        if "service_timeout" in inspect.signature(apprise.AppriseAsset).parameters:
            settings["service_timeout"] = 0
        asset = apprise.AppriseAsset(**settings)
        asset.app_id = asset.app_desc = "launchpad"
        for url_number, url in enumerate(urls, 1):
            name, services = f"notification URL {url_number} of {len(urls)}", apprise.Apprise()
            with suppress(Exception):
                if service := apprise.Apprise.instantiate(url, asset=asset):
                    services.add(service)
            if not len(services):
                raise LaunchpadError(
                    f"{name} is not one that apprise understands (it is a secret, so not shown)",
                    fix="write it as slack://A/B/C, ntfys://HOST/TOPIC or jsons://HOST/PATH; "
                    "`apprise --details` lists all forms",
                )
            self._services[name] = services

    def send(self, notification: Notification) -> None:
        """Return immediately. Each delivery has its own thread, so that none blocks another."""
        for name, services in self._services.items():
            delivery = _Delivery(name)
            delivery.thread = threading.Thread(
                target=_deliver_notification, args=(services, notification, delivery), daemon=True
            )
            delivery.thread.start()
            self._deliveries.append(delivery)

    def collect_errors(self, timeout_s: float | None = None) -> Iterator[str]:
        """Yield the errors of finished deliveries. With `timeout_s`, wait and report timeouts."""
        deadline = time.monotonic() + (timeout_s or 0)
        for delivery in list(self._deliveries):
            assert delivery.thread is not None
            delivery.thread.join(max(deadline - time.monotonic(), 0))
            if not delivery.thread.is_alive():
                self._deliveries.remove(delivery)
                if not delivery.was_accepted:
                    yield f"{delivery.name} did not accept a notification"
            elif timeout_s is not None:
                yield f"{delivery.name} timed out, so its notification may be lost"


def check_urls(urls: Sequence[str]) -> None:
    """Validate `urls` at submission, so that the job is not rejected after queueing."""
    if urls:
        NotificationSender(urls)


def _deliver_notification(services: Any, notification: Notification, delivery: _Delivery) -> None:
    with suppress(Exception):  # a traceback could show the URL
        delivery.was_accepted = bool(
            services.notify(
                notification.body,
                title=notification.title,
                notify_type=notification.kind,
                body_format="text",
            )
        )
