"""An experiment keeps its keys out of its output directory."""

import shutil

import pytest

from flforensics.errors import InputError
from flforensics.roles.authority import default_terms
from flforensics.stores.founding import found, pseudonyms
from flforensics_flower.experiment.directories import open_experiment, resolve_private_directory
from flforensics_flower.experiment.settings import read_settings

SETTINGS = read_settings("mnist")


def get_authority(output_directory, private_directory=None):
    private_directory = resolve_private_directory(output_directory, private_directory)
    with open_experiment(output_directory, private_directory, SETTINGS) as federation:
        assert "investigator" in federation.local_parties()
        return federation.authority


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_keys_are_in_sibling_directory_and_are_reused(tmp_path):
    assert get_authority(tmp_path / "run") == get_authority(tmp_path / "run")
    assert list_names(tmp_path / "run") == {"experiment.toml", "trust.pub"}
    assert (tmp_path / "run.private" / "parties").stat().st_mode & 0o077 == 0


def test_moved_private_directory_must_be_named(tmp_path):
    authority = get_authority(tmp_path / "run")
    (tmp_path / "run.private").rename(tmp_path / "keys")
    with pytest.raises(InputError, match="does not hold the keys"):
        get_authority(tmp_path / "run")
    assert get_authority(tmp_path / "run", tmp_path / "keys") == authority


def test_private_directory_of_another_experiment_is_refused(tmp_path):
    get_authority(tmp_path / "first")
    get_authority(tmp_path / "second")
    with pytest.raises(InputError, match="does not hold the keys"):
        get_authority(tmp_path / "first", tmp_path / "second.private")
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(InputError, match=r"first\.private is not empty"):
        get_authority(tmp_path / "first")


@pytest.mark.parametrize("private_name", ["run", "run/keys", "."])
def test_nested_directories_are_refused(tmp_path, private_name):
    with pytest.raises(InputError, match="neither contains the other"):
        get_authority(tmp_path / "run", tmp_path / private_name)


def test_running_experiment_is_locked(tmp_path):
    experiment = open_experiment(tmp_path / "run", tmp_path / "run.private", SETTINGS)
    with experiment, pytest.raises(InputError, match="is running"):
        get_authority(tmp_path / "run")


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_output_directory_with_keys_is_migrated(tmp_path, is_interrupted):
    output_directory, private_directory = tmp_path / "run", tmp_path / "run.private"
    authority = found(output_directory, pseudonyms(SETTINGS.clients), default_terms()).authority
    (output_directory / "experiment.toml").write_text(SETTINGS.dumps())
    (output_directory / "evidence").mkdir()
    (output_directory / "truth.json").write_text("{}")
    if is_interrupted:
        private_directory.mkdir()
        shutil.copy(output_directory / "trust.pub", private_directory)
        shutil.move(output_directory / "parties", private_directory)
    assert get_authority(output_directory) == authority
    assert list_names(output_directory) == {".gitignore", "experiment.toml", "trust.pub"}
    assert list_names(private_directory) >= {"parties", "evidence", "truth.json"}
