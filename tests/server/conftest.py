import pytest

from tests.support.servers import in_this_process


@pytest.fixture(scope="module")
def served(lm):
    with in_this_process(lm) as client_and_service:
        yield client_and_service


@pytest.fixture
def client(served):
    return served[0]
