import pytest

import moejax
from tests.support.multimodal import write_multimodal


@pytest.fixture(scope="session")
def vl_folder(tmp_path_factory):
    return write_multimodal(tmp_path_factory.mktemp("vl"), "vl")


@pytest.fixture(scope="session")
def omni_folder(tmp_path_factory):
    return write_multimodal(tmp_path_factory.mktemp("omni"), "omni")


@pytest.fixture(scope="session")
def vl(vl_folder):
    return moejax.load(vl_folder)


@pytest.fixture(scope="session")
def omni(omni_folder):
    return moejax.load(omni_folder)
