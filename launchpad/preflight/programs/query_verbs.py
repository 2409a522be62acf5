"""Loads the verbs library as NCCL does, and counts the devices that it has a driver for."""

import ctypes
import sys


def main() -> None:
    count = None
    for name in filter(None, [*sys.argv[1:], "libibverbs.so", "libibverbs.so.1"]):
        try:
            verbs = ctypes.CDLL(name)
        except OSError:
            continue
        device_count = ctypes.c_int(0)
        verbs.ibv_get_device_list(ctypes.byref(device_count))
        count = device_count.value
        break
    print("launchpad-report", ascii({"devices": count}), flush=True)


if __name__ == "__main__":
    main()
