import os

import pytest

from tests.training.processes import Processes


@pytest.fixture(scope="session")
def processes():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    server = Processes()
    yield server
    server.close()
