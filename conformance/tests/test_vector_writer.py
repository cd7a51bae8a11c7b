import hashlib
import json
import os
import subprocess
import sys

import pytest

from flforensics.errors import InputError
from flforensics_conformance.generate.writer import remove_unused, write_level
from flforensics_conformance.suite import VECTORS, load
from flforensics_conformance.vector import Attachment, Repeated, Vector


def vector(name="one", **fields):
    return Vector(name, ("ENC-1",), False, {"op": "any", **fields}, {"valid": True})


def stored(folder):
    return sorted(path.name for path in (folder / "files").iterdir())


def test_bytes_in_each_form_come_back_as_hex(tmp_path):
    forms = [b"\xab", Attachment("server.flf", b"\x01\x02"), Repeated(b"\x01\x02\x03", 7)]
    write_level(tmp_path, "merkle", [vector(forms=forms, again=forms[1], top=2**53)])
    (case,) = load(tmp_path)
    assert case.request == {
        "op": "any",
        "forms": ["ab", "0102", "01020301020301"],
        "again": "0102",
        "top": 2**53,
    }
    assert stored(tmp_path) == [f"server-{hashlib.sha256(bytes([1, 2])).hexdigest()[:12]}.flf"]


@pytest.mark.parametrize(
    "value", [1.0, 2**53 + 1, -(2**53) - 1, {"file": "a"}, {"repeat": "00", "length": 1}], ids=str
)
def test_what_a_reader_could_get_wrong_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match="cannot hold"):
        write_level(tmp_path, "merkle", [vector(value=[value])])


def test_a_repeated_name_is_refused(tmp_path):
    with pytest.raises(ValueError, match="repeats"):
        write_level(tmp_path, "merkle", [vector("one"), vector("One")])


def test_only_attachments_that_no_level_uses_are_removed(tmp_path):
    write_level(tmp_path, "merkle", [vector(data=Attachment("kept.bin", b"1"))])
    write_level(tmp_path, "digest", [vector(data=Attachment("dropped.bin", b"2"))])
    write_level(tmp_path, "digest", [vector()])
    (tmp_path / "files/notes.txt").write_text("not ours")
    remove_unused(tmp_path)
    assert [name.partition("-")[0] for name in stored(tmp_path)] == ["kept", "notes.txt"]


def test_a_vector_reads_no_file_outside_its_folder(tmp_path):
    write_level(tmp_path, "merkle", [vector()])
    level = json.loads((tmp_path / "merkle.json").read_text())
    level["vectors"][0]["request"]["data"] = {"file": "files/../merkle.json"}
    (tmp_path / "merkle.json").write_text(json.dumps(level))
    with pytest.raises(InputError, match="not in files/"):
        _ = load(tmp_path)[0].request


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_the_command_writes_the_chosen_levels_the_same_each_time(tmp_path, hash_seed):
    command = [sys.executable, "-m", "flforensics_conformance.generate", "--level", "record"]
    subprocess.run([*command, tmp_path], check=True, env=os.environ | {"PYTHONHASHSEED": hash_seed})
    assert [path.name for path in tmp_path.glob("*.*")] == ["record.json"]
    assert (tmp_path / "record.json").read_bytes() == (VECTORS / "record.json").read_bytes()
