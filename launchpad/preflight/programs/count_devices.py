"""Reports torch's accelerator count, for hardware that NVML does not cover."""

import os
import sys


def main() -> None:
    program_directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [directory for directory in sys.path if directory != program_directory]
    import torch

    devices = getattr(torch, "accelerator", torch.cuda)
    count = devices.device_count() if devices.is_available() else 0
    print("launchpad-report", ascii({"count": count}), flush=True)


if __name__ == "__main__":
    main()
