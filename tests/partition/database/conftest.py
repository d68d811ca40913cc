import pytest

from tests import postgres


@pytest.fixture(scope="session")
def server():
    if not postgres.PROGRAMS:
        pytest.skip(postgres.ABSENT)
    with postgres.running_server() as running:
        yield running
