"""The leader's checkpoint handling: tracks saves, protects them, and resumes from them.

Each subpackage imports only from those after it: manager, resume, storage, then history and
formats, which are independent. The rank's side is `launchpad.probe.checkpointing`.
"""
