"""Deployed models, lineage and recovery, on an honest run with one thing changed."""

import io
import json
import subprocess
import sys
import zipfile
from functools import cache

import numpy as np
import pytest
from typer.testing import CliRunner
from world import World, initial_model, scan, shifted

from flforensics import investigate
from flforensics.cli.main import app
from flforensics.errors import ForensicsError, InputError, UnreachableError
from flforensics.investigate.grid import State
from flforensics.records.ledger import Status
from flforensics.records.rounds import Receipt
from flforensics.stores.files import open_evidence
from flforensics.stores.keys import public_pem, read_public_key
from flforensics.wire import cose
from flforensics.wire.model import BFLOAT16, model_digest


@cache
def run():
    """client-2 joins in round 2 of 3. Returns the world and each round's model."""
    world, models = World().start(3), [initial_model()]
    for names in (world.clients[:2], world.clients, world.clients[:2]):
        world.open(names)
        world.conclude([world.reply(name) for name in names])
        models.append(world.model)
    return world.finish(), models


def evidence(world, without=()):
    files = [scan(data, name) for name, data in world.export().items() if name not in without]
    return files, world.authority.public_key


def flf(*arguments, expect=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


@pytest.fixture
def bundle(tmp_path):
    world, _ = run()
    for name, data in world.export().items():
        (tmp_path / f"{name}.flf").write_bytes(data)
    (tmp_path / "trust.pub").write_bytes(public_pem(world.authority.public_key))
    return tmp_path, "--trust", tmp_path / "trust.pub"


def simulated(tmp_path, scenario, *options):
    flf("sim", "run", "--scenario", scenario, "--out", tmp_path / "run", *options)
    return tmp_path / "run", "--trust", tmp_path / "run/trust.pub"


def opened(bundle):
    return open_evidence([bundle[0]]), read_public_key(bundle[2])


def safetensors(header, body):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def npz(**arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


MIXED = {
    "half": np.array([0x3F80, 0xC000], "<u2").view(BFLOAT16),
    "count": np.array(7, np.int64),
    "empty": np.zeros((0, 2), np.float32),
    "mask": np.array([[True], [False]]),
}


def test_safetensors_and_npz_give_the_digest(tmp_path):
    header = {
        "__metadata__": {"format": "pt"},
        "mask": entry("BOOL", [2, 1], 12, 14),
        "count": entry("I64", [], 4, 12),
        "empty": entry("F32", [0, 2], 12, 12),
        "half": entry("BF16", [2], 0, 4),
    }
    opaque = MIXED | {"half": MIXED["half"].view("V2")}
    body = b"".join(tensor.tobytes() for tensor in MIXED.values())
    for data in (safetensors(header, body), npz(**MIXED), npz(**opaque)):
        (tmp_path / "model").write_bytes(data)
        assert investigate.digest_of_file(tmp_path / "model") == model_digest(MIXED)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_torch_state_dict_gives_the_digest_and_runs_no_code(tmp_path):
    torch = pytest.importorskip("torch")
    state = {name: torch.from_numpy(t) for name, t in MIXED.items() if name != "half"}
    state["half"] = torch.nn.Parameter(torch.tensor([1, -2], dtype=torch.bfloat16))
    path = tmp_path / "model.pt"
    for is_zip in (True, False):
        torch.save(state, path, _use_new_zipfile_serialization=is_zip)
        assert investigate.digest_of_file(path) == model_digest(MIXED)
    for content in ({"a": Trap(tmp_path / "ran")}, {"state_dict": state}, [1]):
        torch.save(content, path)
        with pytest.raises(InputError, match="state_dict"):
            investigate.digest_of_file(path)
    assert not (tmp_path / "ran").exists()


def other_zip():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "hello")
    return stream.getvalue()


ONE = json.dumps(entry("U8", [1], 0, 1)).encode()
BAD_MODELS = {
    "empty": b"",
    "text": b"not a model at all",
    "pickled": npz(a=np.array([{}], object)),
    "strings": npz(a=np.array(["a"])),
    "cut": npz(a=np.ones(9))[:-30],
    "other zip": other_zip(),
    "long header": b"\xff" * 8 + b"{}",
    "short": safetensors({"a": entry("F32", [2], 0, 8)}, bytes(4)),
    "spare bytes": safetensors({"a": entry("U8", [1], 0, 1)}, bytes(2)),
    "overlap": safetensors({"a": entry("U8", [1], 0, 1), "b": entry("U8", [1], 0, 1)}, bytes(1)),
    "twice": safetensors(b'{"a":%b,"a":%b}' % (ONE, ONE), bytes(1)),
    "float8": safetensors({"a": entry("F8_E5M2", [1], 0, 1)}, bytes(1)),
}


@pytest.mark.parametrize("kind", BAD_MODELS)
def test_a_bad_model_file_is_refused(tmp_path, kind):
    (tmp_path / "model").write_bytes(BAD_MODELS[kind])
    with pytest.raises(InputError, match="cannot be read as a model"):
        investigate.digest_of_file(tmp_path / "model")


def test_only_an_anchored_output_exits_0(bundle, tmp_path):
    def ask(model, expect):
        np.savez(tmp_path / "m.npz", **model)
        output = flf("audit", *bundle, "--json", "--model", tmp_path / "m.npz", expect=expect)
        return tuple(map(json.loads(output)["model"].get, ("match", "rounds", "is_final")))

    models = run()[1]
    foreign = shifted(models[3], 1e-3)
    assert ask(models[3], 0) == ("anchored", [3], True)
    assert ask(models[2], 0) == ("anchored", [2], False)
    assert ask(models[0], 1) == ("initial", [], False)
    assert ask(foreign, 1) == ("none", [], False)
    page = tmp_path / "page.html"
    text = flf("audit", *bundle, "--model", tmp_path / "m.npz", "--html", page, expect=1)
    assert "is NOT the output" in text and "is NOT the output" in page.read_text()
    for path in [*tmp_path.glob("validator-*.flf"), tmp_path / "witness.flf"]:
        path.unlink()
    (tmp_path / "server.flf").unlink()
    assert ask(models[3], 3) == ("unknown", [], False)


def test_a_model_that_only_the_server_signed_is_not_anchored(world):
    world.train()
    world.settle()
    world.down |= set(world.terms.validators)
    world.train()
    with pytest.raises(UnreachableError):
        world.settle()
    match = investigate.match_model(
        investigate.inquire(*evidence(world)), model_digest(world.model)
    )
    assert (match.match, match.rounds) == ("unanchored", [2])
    with pytest.raises(ForensicsError, match="no anchored summary"):
        investigate.make_proof(*evidence(world), "client-0", 2)


def test_the_page_never_replaces_evidence(bundle, tmp_path):
    with pytest.raises(InputError, match="choose another name"):
        flf("audit", *bundle, "--html", tmp_path / "server.flf")


def test_a_plain_audit_loads_nothing_heavy(bundle):
    command = [sys.executable, "-X", "importtime", "-m", "flforensics", "audit", *bundle]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {"jinja2", "numpy", "torch"} & set(imports.split())


def test_replay_widens_the_scope(tmp_path):
    bundle = simulated(tmp_path, "honest", "--replay", "--clients", 3, "--rounds", 2)
    for extra in ([], ["--html", tmp_path / "page.html"]):
        assert "(scope: computation)" in flf("audit", *bundle, "--replay", *extra)


def test_a_model_is_traced_to_its_updates(bundle):
    last = json.loads(flf("trace", *bundle, "--json"))
    assert (last["verdict"], last["round"], last["complete"]) == ("verified", 3, True)
    assert [len(step["updates"]) for step in last["rounds"]] == [2, 3, 2]
    assert "client-2" not in flf("trace", *bundle, "--round", 1)
    trace = investigate.trace_model(*evidence(run()[0]), model_digest(run()[1][2]))
    assert [step.output.round for step in trace.steps] == [1, 2]
    with pytest.raises(ForensicsError, match="no authentic summary"):
        flf("trace", *bundle, "--round", 4)
    with pytest.raises(InputError, match="only one"):
        flf("trace", *bundle, "--round", 1, "--client", "client-0")


def test_later_models_inherit_an_update(bundle):
    trace = json.loads(flf("trace", *bundle, "--client", "client-2", "--json"))
    assert [model["round"] for model in trace["inherited"]] == [2, 3]
    (turn,) = trace["history"]
    assert [record["type"] for record in turn["records"]] == ["commitment", "receipt"]
    assert "the models of rounds 2-3" in flf("trace", *bundle, "--client", "client-2")
    with pytest.raises(InputError, match="not the pseudonym"):
        flf("trace", *bundle, "--client", "witness")


def test_nothing_is_traced_under_another_authority():
    files, _ = evidence(run()[0])
    with pytest.raises(ForensicsError, match="no authentic round"):
        investigate.trace_model(files, run()[0].signers["server"].public_key)


def test_an_invented_update_is_not_counted(tmp_path):
    bundle = simulated(tmp_path, "fabricate-before-signed")
    inquiry = investigate.inquire(*opened(bundle))
    steps = investigate.trace_model(*opened(bundle)).steps
    assert sum(len(step.used) for step in steps) <= inquiry.audit.coverage.receipts
    assert any(step.unbacked for step in steps)
    assert flf("trace", *bundle, expect=1).startswith("VIOLATED")


def test_a_broken_lineage_is_not_bridged(tmp_path):
    trace = investigate.trace_model(*opened(simulated(tmp_path, "swap-base-model")))
    assert len(trace.steps) < trace.audit.coverage.rounds


@pytest.mark.parametrize(
    ("scenario", "status", "state"),
    [
        ("delete-after-unsigned", Status.USED, State.USED),
        ("delete-after-signed", Status.USED, State.USED),
        ("delete-before-signed", None, State.UNACCOUNTED),
    ],
)
def test_a_deleted_record_is_recovered(tmp_path, scenario, status, state):
    bundle, out = simulated(tmp_path, scenario), tmp_path / "out"
    (lost,) = json.loads(flf("recover", *bundle, "--out", out, "--json"))["recovered"]
    assert lost["status"] == status
    receipt = cose.parse((out / f"{lost['files']}.receipt.cose").read_bytes(), Receipt)
    assert receipt.id.hex() == lost["receipt"]
    assert (
        investigate.inquire(*opened(bundle)).grid.row(lost["client"])[lost["round"] - 1] % 16
        == state
    )
    with pytest.raises(InputError, match="not empty"):
        flf("recover", *bundle, "--out", out)


def test_recovery_needs_the_witness_and_not_the_server():
    world, _ = run()
    assert investigate.recover(*evidence(world)).lost == []
    assert len(investigate.recover(*evidence(world, ["server"])).lost) == 7
    with pytest.raises(InputError, match="witness's file"):
        investigate.recover(*evidence(world, ["witness"]))


def test_a_proof_from_the_command_line(bundle, tmp_path):
    path, trust = tmp_path / "mine.proof", bundle[1:]
    flf("proof", "make", *bundle, "--client", "client-2", "--round", 2, "--out", path)
    assert flf("proof", "verify", path, *trust).startswith("VALID. client-2's update in round 2")
    trust[1].write_bytes(public_pem(run()[0].signers["server"].public_key))
    assert json.loads(flf("proof", "verify", path, *trust, "--json", expect=1))["valid"] is False
