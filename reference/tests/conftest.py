import pytest
from openssl_tsa import Authority
from world import World


@pytest.fixture
def world():
    """Three clients and four validators, with a charter for two rounds."""
    return World().start()


@pytest.fixture(scope="session")
def tsa(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tsa"))


@pytest.fixture(scope="session")
def other_tsa(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("other"))
