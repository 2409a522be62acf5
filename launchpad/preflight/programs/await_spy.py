"""A target process for py-spy: permits ptrace by launchpad's other children, and sleeps."""

import ctypes
import signal
import sys

PR_SET_PTRACER = 0x59616D61


def wait_for_py_spy() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(int(sys.argv[1])), 0, 0, 0)
    print("launchpad-report", {}, flush=True)
    signal.pause()


if __name__ == "__main__":
    wait_for_py_spy()
