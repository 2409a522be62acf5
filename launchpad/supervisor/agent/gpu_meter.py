"""Caches the load of this node's GPUs. A subprocess queries NVML, so no call here blocks."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from launchpad.watchdog.observations import GpuLoad

_MAX_READING_AGE_S = 15.0


class GpuMeter:
    def __init__(self, job_env: Mapping[str, str]) -> None:
        self._env = {**os.environ, "CUDA_VISIBLE_DEVICES": job_env.get("CUDA_VISIBLE_DEVICES", "")}
        self._gpus: list[dict[str, Any]] = []
        self._read_at = 0.0
        self._reader_task: asyncio.Task[None] | None = None
        self._is_closed = False

    def get_load(self, pid: int, local_rank: int) -> GpuLoad | None:
        """Return the load of the GPU that `pid` uses. The first call starts the subprocess."""
        if self._reader_task is None and not self._is_closed:
            self._reader_task = asyncio.ensure_future(self._read_loads())
        gpus = self._gpus if time.monotonic() - self._read_at < _MAX_READING_AGE_S else []
        # A rank often has a small context on GPU 0 too. In a container, NVML has other pids.
        bytes_by_gpu = {
            index: size
            for index, gpu in enumerate(gpus)
            for user_pid, size in gpu["users"]
            if user_pid == pid
        }
        index = max(
            bytes_by_gpu,
            key=lambda gpu_index: (bytes_by_gpu[gpu_index], gpu_index == local_rank),
            default=local_rank,
        )
        if index >= len(gpus):
            return None
        return GpuLoad(gpus[index]["percent"], gpus[index]["bytes"], gpus[index]["total_bytes"])

    def close(self) -> None:
        self._is_closed = True
        if self._reader_task:
            self._reader_task.cancel()

    async def _read_loads(self) -> None:
        devnull = asyncio.subprocess.DEVNULL
        with suppress(OSError, ValueError):
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "launchpad.host.gpu_load"),
                stdin=devnull,
                stdout=asyncio.subprocess.PIPE,
                stderr=devnull,
                env=self._env,
                cwd="/",  # `-m` would import from the job's working directory first
            )
            try:
                assert process.stdout is not None
                async for line in process.stdout:
                    self._gpus, self._read_at = json.loads(line), time.monotonic()
            finally:
                process.kill()
