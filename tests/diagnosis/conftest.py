import textwrap

import pytest

from launchpad.diagnosis.catalogue import load_catalogue
from launchpad.diagnosis.log_diagnosis import diagnose_bytes


@pytest.fixture(scope="session")
def catalogue():
    return load_catalogue()


@pytest.fixture(scope="session")
def diagnose(catalogue):
    def diagnose(*parts):
        log = "\n".join(textwrap.dedent(part).strip("\n") for part in parts) + "\n"
        return diagnose_bytes(log.encode(), catalogue)

    return diagnose
