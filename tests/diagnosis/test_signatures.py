"""Each line of signatures.tsv, in the format that its program logs, maps to the expected cause."""

from pathlib import Path

import pytest

ROWS = Path(__file__).with_name("signatures.tsv").read_text().splitlines()
CASES = [tuple(row.split("\t")) for row in ROWS]
PREFIX_FORMATS = {
    "plain": "{}",
    "torch": "[rank3]: {}",
    "srun": " 1: {}",
    "tee": "[default1]:{}",
    "kubectl": "[pod/job-1-x7k/main] 2026-01-02T10:00:00.123456789Z {}",
    "mpirun": "[1,3]<stderr>:{}",
    "ts": "2026-01-02 10:00:00 {}",
    "pdsh": "node2: {}",
    "colour": "\x1b[1;31m{}\x1b[0m\r",
    "bar": " 40%|##  | 4/10 [00:01<00:02,  3.00it/s]\r{}",
}


@pytest.mark.parametrize("prefix_format", PREFIX_FORMATS)
def test_each_line_gives_its_cause(diagnose, prefix_format):
    actual = [
        (diagnose("x\n" + PREFIX_FORMATS[prefix_format].format(line)).cause, line)
        for _, line in CASES
    ]
    expected = [(None if cause == "-" else cause, line) for cause, line in CASES]
    assert [pair for pair in actual if pair not in expected] == []


def test_every_cause_that_a_log_can_show_has_a_line(catalogue):
    expected_without_line = {"rank-stalled", "corrupt-file"}  # the latter needs a traceback
    assert set(catalogue.causes) - {cause for cause, _ in CASES} == expected_without_line
