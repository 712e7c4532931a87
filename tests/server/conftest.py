import pytest

import moejax
from tests.support.chats import FULL_TEMPLATE
from tests.support.models import LOPSIDED, byte_vocabulary, write_gguf
from tests.support.servers import in_this_process


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """The weights of `lm`, with a template that takes tools and variables."""
    vocabulary = *byte_vocabulary(LOPSIDED["vocab_size"]), FULL_TEMPLATE
    return write_gguf(tmp_path_factory.mktemp("chat") / "model.gguf", mix="Q4_K_M", vocabulary=vocabulary)


@pytest.fixture(scope="module")
def served(chat_file):
    with in_this_process(moejax.load(chat_file)) as client_and_service:
        yield client_and_service


@pytest.fixture
def client(served):
    return served[0]
