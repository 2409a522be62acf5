"""The scanner skips repeated matches in a log that is flooded with errors."""

from pathlib import Path

from launchpad.diagnosis.catalogue import load_catalogue
from launchpad.diagnosis.log_diagnosis import diagnose_files
from launchpad.diagnosis.signature_matcher import SignatureMatcher

TABLE = Path(__file__).with_name("signatures.tsv").read_text().splitlines()
FATAL_ERROR = """\
[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB
E0102 10:00:00 api.py:869] failed (exitcode: 1) local_rank: 3 (pid: 7) of binary: python
"""


def test_flood_of_distinct_errors_is_sampled_and_the_fatal_error_is_found(tmp_path, monkeypatch):
    errors = [row.split("\t")[1] + "\n" for row in TABLE if "\t" in row] * 500
    steps = [f"step {n} loss 0.5\n" for n in range(30_000)]
    log = tmp_path / "job.log"
    log.write_text("".join([*errors, *steps, FATAL_ERROR, "cleaning up\n" * 80_000]))
    match_line, matched_lines = SignatureMatcher.match_line, []
    monkeypatch.setattr(
        SignatureMatcher, "match_line", lambda *args: matched_lines.append(1) or match_line(*args)
    )
    diagnosis = diagnose_files([log], load_catalogue())
    assert (diagnosis.cause, diagnosis.ranks) == ("gpu-oom", (3,))
    assert len(matched_lines) < len(errors) / 3
