"""The maths is tested in each script that has it, so that a fault in one alone fails a test of behaviour."""

import pytest
from support import SCRIPTS


@pytest.fixture(params=SCRIPTS, ids=lambda script: script.ALGORITHM)
def script(request):
    return request.param


@pytest.fixture(params=SCRIPTS[1:], ids=lambda script: script.ALGORITHM)
def soft(request):
    return request.param
