import os

import pytest

from flforensics.services.process import serving
from flforensics_flower.isolation import OFFLINE
from flforensics_flower.locate import ENVIRONMENT

os.environ.update(OFFLINE)  # Flower reads these on import
pytest.register_assert_rewrite("flower_world")


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    from flower_world import make_federation

    federation = make_federation(tmp_path_factory.mktemp("federation"))
    with serving(federation.folder):
        yield federation


@pytest.fixture
def world(served, tmp_path, monkeypatch):
    from flower_world import World

    monkeypatch.setenv(ENVIRONMENT, str(served.folder))
    return World(served, tmp_path)
