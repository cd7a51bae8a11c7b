"""Hostile input is refused in bounded time and memory, and the largest valid records decode."""

import io
import re
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from specimens import encoded, specimens
from test_decoding import EDITS, VALUES, mutate, seeded
from world import World, eventful_world, scan

from flforensics.aggregation.updates import Update
from flforensics.audit import audit, limits
from flforensics.errors import DecodeError, InputError, LimitError
from flforensics.records import api, evidence
from flforensics.records.base import MAX_CLIENTS, MAX_ROUNDS, Reason
from flforensics.records.evidence import Item, Kept
from flforensics.records.ledger import Disposition, LedgerRow, Status
from flforensics.records.private import Disclosure
from flforensics.records.proof import SIGNATURE as PROOF_SIGNATURE
from flforensics.records.proof import InclusionProof
from flforensics.records.registry import Setting
from flforensics.records.retention import MAX_TENSORS, Dtype, Owner, Retained, TensorInfo
from flforensics.records.rounds import CloseRequest
from flforensics.roles.intake import Reply
from flforensics.stores.keys import public_pem
from flforensics.wire import cbor, cose, schema, sealed
from flforensics.wire.frames import read_frames

MAX_MEMORY_KB, MAX_CPU_S = 300_000, 2
# `ru_maxrss` would include the memory of the test process that started the command.
MEASURED_MAIN = """
import atexit, pathlib, sys, time
from flforensics.cli.main import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(status.read_text(), "CPU:", time.process_time(), file=sys.stderr))
main()
"""
DISCLOSURE, ROW = Disclosure("", bytes(16)), LedgerRow(b"", bytes(32))


@cache
def get_files():
    return eventful_world().export()


def make_array(element, count):
    length = cbor.encode(count)
    return bytes([length[0] | 0x80]) + length[1:] + element * count


def make_frame(round_number, body):
    return cbor.encode(Item(round_number, body).encode())


def make_envelope(payload):
    protected, *_ = cbor.decode(eventful_world().seal(1).raw, list)
    return cbor.encode([protected, {}, payload, bytes(64)])


def make_kept_frame(envelope):
    return cbor.encode(cbor.encode({1: 1, 2: ["kept", {1: envelope}]}))


def make_forged_frames(count):
    world = eventful_world()
    raw = world.sign("server", CloseRequest(world.experiment, 1)).raw
    return b"".join(make_kept_frame(raw[:-64] + index.to_bytes(64)) for index in range(count))


def make_round_frames(body, count):
    return b"".join(make_frame(MAX_ROUNDS * 2**20 + index, body) for index in range(count))


def make_tensor_list_frame(count):
    prefix = Item(1, Retained(Owner.OUTPUT, None, ())).encode()[:-1]
    return cbor.encode(prefix + make_array(TensorInfo("", Dtype.BOOL, (0,)).encode(), count))


def make_server_file(frames):
    """Return a file with the server's header and a valid trailer around `frames`."""
    world, stream = eventful_world(), io.BytesIO()
    items = (content for _, content in read_frames(io.BytesIO(frames)))
    world.server.export(world.experiment, stream, items, evidence.Level.ADMIN)
    return stream.getvalue()


def prepend_header(frames):
    _, (head, header), *_ = read_frames(io.BytesIO(get_files()["server"]))
    return evidence.SIGNATURE + head + header + frames


def run_audit(server_file):
    files = [scan(data, name) for name, data in (get_files() | {"server": server_file}).items()]
    return audit(files, eventful_world().authority.public_key)


# By name: the frames of the server's file, and a part of the expected message.
HOSTILE_FRAMES = {
    "empty maps": (lambda: cbor.encode(make_array(b"\xa0", 16 << 20)), "data items; the limit"),
    "nested maps": (
        lambda: cbor.encode(make_array(b"\xa1\x00" * 8 + b"\x00", 58_000)) * 30,
        "too much is undecodable",
    ),
    "empty maps in a payload": (
        lambda: make_kept_frame(make_envelope(make_array(b"\xa0", 16 << 20))),
        "data items; the limit",
    ),
    "empty maps in a ledger entry": (
        lambda: make_frame(1, LedgerRow(make_array(b"\xa0", 400_000), bytes(32))) * 75,
        "too much is undecodable",
    ),
    "empty frames": (lambda: b"\x40" * 30_000_000, "frames in"),
    "undecodable items": (lambda: cbor.encode(bytes(30)) * 300_000, "too much is undecodable"),
    "disclosures": (lambda: make_frame(1, DISCLOSURE) * 200_000, "is refused"),
    "ledger rows": (lambda: make_frame(1, ROW) * 200_000, "is refused"),
    "forged records": (lambda: make_forged_frames(20_000), "is refused"),
    "tensor list": (lambda: make_tensor_list_frame(1_000_000), "data items; the limit"),
    "tensor lists": (lambda: make_tensor_list_frame(250_000) * 10, "array of (0..65536) elements"),
}


def run_measured(*arguments):
    command = [sys.executable, "-c", MEASURED_MAIN, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    memory_kb, cpu_s = re.search(r"(?s)VmHWM:\s+(\d+).*CPU: (\S+)", result.stderr).groups()
    return result.returncode, result.stdout + result.stderr, int(memory_kb), float(cpu_s)


def write_bundle(directory, server_file):
    for name, data in (get_files() | {"server": server_file}).items():
        (directory / f"{name}.flf").write_bytes(data)
    (directory / "trust.pub").write_bytes(public_pem(eventful_world().authority.public_key))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="peak memory is read from /proc")
@pytest.mark.parametrize("name", HOSTILE_FRAMES)
def test_hostile_file_is_refused_in_bounded_time_and_memory(name, tmp_path):
    make_frames, expected = HOSTILE_FRAMES[name]
    write_bundle(tmp_path, prepend_header(make_frames() + cbor.encode(b"no trailer")))
    commands = [("audit", tmp_path, "--trust", tmp_path / "trust.pub")]
    if name.startswith("empty"):
        commands.append(("inspect", tmp_path / "server.flf", "--json"))
    for command in commands:
        exit_code, output, memory_kb, cpu_s = run_measured(*command)
        assert exit_code in (1, 2), output
        assert expected in " ".join(output.split())
        assert memory_kb < MAX_MEMORY_KB
        # The factor allows for a slow test machine. Without the limits it takes 20 s or more.
        assert cpu_s < 3 * MAX_CPU_S


def test_audit_stops_at_each_limit():
    over_limit = {
        "more than 1024 items are invalid": make_forged_frames(limits.MAX_INVALID_ITEMS + 1),
        "too much is undecodable": make_frame(1, ROW) * (evidence.MAX_UNDECODABLE_COUNT + 1),
        "than the enrolled keys account for": make_forged_frames(5000),
        "more than 256 rounds have no": make_round_frames(DISCLOSURE, 257),
    }
    for expected, frames in over_limit.items():
        try:
            result = run_audit(make_server_file(frames))
        except InputError as error:
            assert expected in str(error)
        else:
            assert result.verdict == "violated"
            assert expected in result.coverage.not_checked[-1]
    result = run_audit(make_server_file(make_forged_frames(limits.MAX_INVALID_ITEMS)))
    assert result.coverage.status == "completed"


def test_private_items_are_limited_by_the_records_before_them(monkeypatch):
    monkeypatch.setattr(evidence, "FREE_PRIVATE_ITEMS", 2)
    opening = eventful_world().opened.opening
    allowed_count = 2 + 4 * (1 + len(opening.record.invited))
    frames = make_frame(2, Kept(opening)) + make_frame(2, DISCLOSURE) * allowed_count
    assert len(list(scan(make_server_file(frames)).items())) == 1 + allowed_count
    with pytest.raises(InputError, match=f"more than {allowed_count} disclosures"):
        list(scan(make_server_file(frames + make_frame(2, DISCLOSURE))).items())


def test_the_densest_valid_content_is_within_the_frame_limit():
    tensors = (TensorInfo("", Dtype.BOOL, ()),) * 20_000
    frames = make_frame(1, Retained(Owner.OUTPUT, None, tensors)) + b"\x41\x01" * len(tensors)
    [item] = scan(make_server_file(frames)).items()
    assert item.body.tensors == tensors


def test_a_located_model_keeps_its_tensor_list_encoded():
    file = scan(make_server_file(make_tensor_list_frame(2000) * 5))
    tracemalloc.start()
    try:
        locations = [located for _, located in file.placed_items()]
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 3 * 5 * len(make_tensor_list_frame(2000))
    assert len(locations[4].retained.tensors) == 2000


def test_limits_apply_to_an_encrypted_file():
    world, sink = eventful_world(), io.BytesIO()
    with sealed.sealing(sink, [world.authority.public_key], bytes) as stream:
        stream.write(prepend_header(b"\x40" * 100_000))

    def open_file():
        return sealed.unsealed("file", io.BytesIO(sink.getvalue()), lambda _: world.authority)

    with pytest.raises(InputError, match="it has 4469 frames"):
        evidence.EvidenceFile.scan("file", open_file)
    oversized_header = sealed.SIGNATURE + cbor.encode(make_array(b"\xa0", 1 << 20))
    with pytest.raises(InputError, match="its header is damaged"):
        sealed.unsealed("file", io.BytesIO(oversized_header), lambda _: None)


def test_messages_and_proofs_are_counted_before_they_are_decoded():
    array = make_array(b"\xa0", 1_000_000)
    endpoints = [value for value in vars(api).values() if isinstance(value, api.Endpoint)]
    assert len(endpoints) >= 14
    for endpoint in endpoints:
        for message_type in (endpoint.request, endpoint.answer):
            with pytest.raises(LimitError):
                message_type.decode(array)
    with pytest.raises(LimitError):
        InclusionProof.from_file(PROOF_SIGNATURE + array)
    with pytest.raises(DecodeError, match="data items; the limit"):
        api.Endorse.decode(cbor.encode({1: make_envelope(make_array(b"\0", 3 << 20)), 2: 0, 3: 0}))


def test_an_oversized_nested_record_is_refused_before_it_is_copied():
    with pytest.raises(DecodeError, match="bytes; the limit here is 1048576"):
        api.Register.decode(cbor.encode({1: make_envelope(bytes(2 << 20))}))
    settings = (Setting("n" * 1024, "v" * 1024),) * 256
    request = eventful_world().server.charter.request.record
    request = request.replace(plan=request.plan.replace(settings=settings))
    assert len(eventful_world().sign("server", request).raw) < 0.6 * request.max_bytes


def test_the_largest_records_are_within_the_limits():
    summary, digest = eventful_world().seal(1).record, bytes(32)
    disposition = Disposition(digest, "c", digest, Status.EXCLUDED, Reason.SCREENED, True, digest)
    largest = summary.replace(
        dispositions=(disposition,) * (2 * MAX_CLIENTS),
        unlisted=(specimens()["witnessed"][0].receipt,) * MAX_CLIENTS,
        order=tuple(range(MAX_CLIENTS)),
    )
    assert eventful_world().sign("server", largest).record == largest
    closed = api.Closed(summary.manifest, (specimens()["witnessed"][0],) * MAX_CLIENTS)
    assert api.Closed.decode(closed.encode()) == closed
    invited = tuple(f"{index:064}" for index in range(MAX_CLIENTS))
    opening = eventful_world().opened.opening.record.replace(invited=invited)
    assert eventful_world().sign("server", opening).record == opening
    [item] = scan(make_server_file(make_tensor_list_frame(MAX_TENSORS))).items()
    assert len(item.body.tensors) == MAX_TENSORS


def test_server_retains_no_model_over_the_tensor_limit():
    world = World(clients=1).start()
    model = dict.fromkeys(map(str, range(MAX_TENSORS + 1)), world.model["bias"])
    with pytest.raises(InputError, match="has 65537 tensors; the limit is 65536"):
        world.run(world.server.open_round(1, model, world.clients, world.now_us))
    world.open()
    reply = world.reply("client-0")
    refusal = world.intake().offer(
        Reply("client-0", reply.submission, Update("client-0", model, 10, 0.5))
    )
    assert refusal.reason is Reason.MALFORMED
    assert "65537 tensors" in refusal.message
    assert world.server.vault.inventory(1) == []


def test_the_item_bound_of_each_type_admits_its_specimens():
    for values in specimens().values():
        for value in values:
            record = value.record if isinstance(value, cose.Signed) else value
            cbor.check_heads(encoded(record), schema._struct(type(record)).max_items)


@seeded(100)
@given(VALUES, EDITS)
def test_large_and_small_values_are_judged_alike(value, edits):
    """A large value is checked by its heads, and a small one by encoding it again."""
    padding = cbor.encode(bytes(cbor.MAX_CONTAINERS))
    for data in (cbor.encode(value), mutate(cbor.encode(value), edits)):
        results = []
        for first in (b"\x40", padding):
            with suppress(DecodeError):
                results.append(cbor.decode(b"\x82" + first + data, cbor.any_value)[1])
        assert results == [] or results == [results[0]] * 2


def test_content_of_a_file_with_no_trailer_covers_every_whole_frame():
    first, second = (scan(prepend_header(cbor.encode(last))) for last in (b"a", b"b"))
    assert first.content != second.content
    assert first.content == scan(prepend_header(cbor.encode(b"a") + b"\x42\0")).content
