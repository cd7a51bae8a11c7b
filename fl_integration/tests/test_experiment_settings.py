import pytest

from flforensics.errors import InputError
from flforensics_flower.experiment.settings import PRESETS, read_settings


@pytest.mark.parametrize(
    ("name", "schedule"), [("MNIST", (20, 2)), ("Fashion_MNIST", (20, 2)), ("CIFAR-100", (30, 4))]
)
def test_presets_are_the_papers(name, schedule):
    preset = read_settings(name)
    assert (preset.rounds, preset.training.epochs) == schedule
    assert (preset.clients, preset.alpha, preset.root_samples) == (20, 0.5, 500)
    assert preset.attackers == {"3": "flip", "5": "flip", "8": "backdoor"}
    assert (preset.aggregation, preset.detector) == ("screened", "probe")


@pytest.mark.parametrize("name", PRESETS)
def test_stored_settings_read_back(tmp_path, name):
    (tmp_path / "s.toml").write_text(read_settings(name).dumps())
    assert read_settings(str(tmp_path / "s.toml")) == read_settings(name)


def test_a_file_changes_a_preset_and_the_command_line_the_file(tmp_path):
    text = 'preset = "cifar100"\ndata = "my.npz"\nsplit = "IID"\n[training]\nrate = 1\nbatch = 8'
    (tmp_path / "s.toml").write_text(text)
    changes = ["training.batch = 16", "aggregation=Trimmed-Mean", "evasion.lying=true"]
    read = read_settings(str(tmp_path / "s.toml"), 7, None, changes)
    assert (read.training.epochs, read.training.rate, read.training.batch) == (4, 1, 16)
    assert (read.data, read.split, read.seed) == (str(tmp_path / "my.npz"), "iid", 7)
    assert (read.aggregation, read.evasion.lying) == ("trimmed-mean", True)


@pytest.mark.parametrize(
    ("text", "attackers"),
    [
        ("None", {}),
        ("4", {"4": "backdoor"}),
        ("9; client-2 0,1,", {"9": "flip", "2": "flip", "0": "flip", "1": "backdoor"}),
    ],
)
def test_other_attackers(text, attackers):
    assert read_settings("mnist", attackers=text).attackers == attackers


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("round=3", "did you mean 'rounds'"),
        ("rounds=0", "rounds must be from 1"),
        ("alpha=0,5", "alpha must be of type float"),
        ("training.rate=-1", "rate must be from"),
        ("clients=8", "attacker '8' is not from 0 to 7"),
        ("aggregation=median", "one of screened"),
        ('attackers={1="little"}', "two clients or more"),
        ("privacy.noise=1", "multiple of clip"),
        ("rounds", "KEY=VALUE"),
    ],
)
def test_bad_settings(change, message):
    with pytest.raises(InputError, match=message):
        read_settings("mnist", changes=[change])
