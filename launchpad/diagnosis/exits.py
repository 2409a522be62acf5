"""Parses the exit codes and signals that launchers, schedulers and shells report in logs."""

import re
import signal
from dataclasses import dataclass

from launchpad.diagnosis.cause import Weight

_SIGNAL_BY_MESSAGE = {
    "Killed": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Hangup": signal.SIGHUP,
}
_SIGNAL_MESSAGES = "|".join(_SIGNAL_BY_MESSAGE)
_SHELL_SIGNAL_PATTERN = (
    r"(?:^|line \d+: +\d+ |^\[\d+\][+-]? +(?:\d+ )?|tasks? [\d,-]+: |[\]%] ?)"
    rf"(?P<word>{_SIGNAL_MESSAGES})"
    r"(?: \(core dumped\)|$|  +\S| +(?:python|torchrun|nohup|CUDA_))"
)
_CODE = r"(?P<code>-?\d{1,10})\b"
_SIGNAL_NUMBER = r"(?P<signal>\d\d?)\b"
_RANK = r"(?P<rank>\d{1,7})"

# Maps a literal to search for to the pattern that parses a line containing it.
EXIT_PATTERNS = {
    "failed (exitcode: ": rf"failed \(exitcode: {_CODE}(?:\) local_rank: {_RANK})?",  # torchrun
    "exitcode": rf"^\W*exitcode *: {_CODE}",  # its summary
    ") received by PID": rf"Signal {_SIGNAL_NUMBER} \(\w+\) received",
    "exits with return code = ": rf"return code = {_CODE}",  # DeepSpeed
    "terminated with signal ": rf"process {_RANK} terminated with signal (?P<name>SIG\w+)",  # spawn
    "terminated with exit code ": rf"process {_RANK} terminated with exit code {_CODE}",
    "terminated with code ": rf"Child process with PID \d+ terminated with code {_CODE}",
    "died with <Signals.": r"died with <Signals\.(?P<name>SIG\w+)",  # subprocess
    "returned non-zero exit status ": rf"(?:python[\d.]*|torchrun|deepspeed)'.*status {_CODE}",
    "xited with exit code ": rf"xited with exit code {_CODE}",  # srun, pdsh
    "exited on signal ": rf"rank {_RANK} with PID.* exited on signal {_SIGNAL_NUMBER}",  # mpirun
    "EXIT CODE: ": rf"^= +EXIT CODE: {_CODE}",  # MPICH
    "Exit Code: ": rf"^\s*Exit Code: +{_CODE}",  # kubectl describe
    "with exit code ": rf"(?:finished|terminated|failed) with exit code {_CODE}",
    **dict.fromkeys(_SIGNAL_BY_MESSAGE, _SHELL_SIGNAL_PATTERN),
}

# The cause that a fatal signal implies in the absence of other evidence.
SIGNAL_CAUSES: dict[int, tuple[str, Weight]] = {
    signal.SIGKILL: ("host-oom", "hint"),
    signal.SIGBUS: ("shm-exhausted", "hint"),
    signal.SIGSEGV: ("native-crash", "proof"),
    signal.SIGILL: ("native-crash", "proof"),
    signal.SIGFPE: ("native-crash", "proof"),
    signal.SIGABRT: ("native-crash", "hint"),
    signal.SIGHUP: ("hangup", "proof"),
}


@dataclass(frozen=True)
class ProcessExit:
    code: int  # negative for a signal
    rank: int | None = None  # local to its node


def parse_exit(match: re.Match[str]) -> ProcessExit | None:
    """Return None for exit code 0."""
    groups = match.groupdict()
    if groups.get("word"):
        code = -_SIGNAL_BY_MESSAGE[groups["word"]]
    elif groups.get("name"):
        code = -signal.Signals.__members__.get(groups["name"], signal.SIGTERM)
    elif groups.get("signal"):
        code = -int(groups["signal"])
    else:
        code = int(groups["code"])
    # A shell reports signal N as 128 + N, and sys.exit(-N) gives 256 - N.
    code = next((n for n in (128 - code, code - 256) if -n in SIGNAL_CAUSES), code)
    rank = groups.get("rank")
    return ProcessExit(int(code), int(rank) if rank else None) if code else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was ended by {names.get(-code, f'signal {-code}')}"
