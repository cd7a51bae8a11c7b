"""The wire formats against public vectors and naive transcriptions of their definitions."""

import json
import struct
from base64 import b64decode
from hashlib import sha256

import cbor2
import numpy as np
import pytest
from world import raises, vector_path

from flforensics.errors import DecodeError, InputError
from flforensics.records import api
from flforensics.records.private import clip
from flforensics.records.registry import Hello
from flforensics.records.rounds import CloseRequest
from flforensics.wire import cbor, cose, ed25519, merkle
from flforensics.wire.model import BFLOAT16, layout_digest, model_digest, numeric, update_digest
from flforensics.wire.schema import Uint

GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493


def in_profile(value):
    if isinstance(value, list):
        return all(map(in_profile, value))
    if isinstance(value, dict):
        return not value  # JSON's keys are text
    return isinstance(value, str) or (isinstance(value, int) and -(2**64) <= value < 2**64)


def test_cbor_appendix_a():
    examples = json.loads(vector_path("cbor-appendix-a/appendix_a.json").read_text())
    not_json = {"h''": b"", "h'01020304'": b"\1\2\3\4", "{1: 2, 3: 4}": {1: 2, 3: 4}}
    assert len(examples) == 82
    for example in examples:
        data = bytes.fromhex(example["hex"])
        value = example.get("decoded", not_json.get(example.get("diagnostic")))
        if example["roundtrip"] and (in_profile(value) or example.get("diagnostic") in not_json):
            assert repr(cbor.decode(data, cbor.any_value)) == repr(value)
            assert cbor.encode(value) == data
        else:
            with pytest.raises(DecodeError):
                cbor.decode(data, cbor.any_value)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param("", id="empty"),
        pytest.param("0000", id="trailing byte"),
        pytest.param("1801", id="long integer"),
        pytest.param("580100", id="long length"),
        pytest.param("a202000100", id="unsorted keys"),
        pytest.param("a201000100", id="repeated key"),
        pytest.param("a1f500", id="true as key"),
        pytest.param("a12000", id="negative key"),
        pytest.param("a18000", id="array as key"),
        pytest.param("61ff", id="not UTF-8"),
        pytest.param("d9d9f700", id="self-describing tag"),
        pytest.param("ff", id="break"),
        pytest.param("81" * 999 + "00", id="deep"),
        pytest.param("5b7fffffffffffffff", id="huge bytes"),
        pytest.param("9b7fffffffffffffff", id="huge array"),
    ],
)
def test_the_profile_refuses(data):
    with pytest.raises(DecodeError):
        cbor.decode(bytes.fromhex(data), cbor.any_value)


def test_ed25519_vectors():
    lines = vector_path("ed25519/ed25519").read_text().split()
    assert len(lines) == 1024
    for line in lines:
        secret, public_key, message, signed = map(bytes.fromhex, line.split(":")[:4])
        signer = ed25519.SeedSigner(secret[:32])
        assert (signer.public_key, signer.sign(message)) == (public_key, signed[:64])
        assert ed25519.is_valid_key(public_key)
        assert ed25519.verify(public_key, message, signed[:64])
        assert not ed25519.verify(public_key, message + b"\0", signed[:64])


def test_signatures_that_libraries_disagree_on_are_refused():
    signer, identity = ed25519.SeedSigner(bytes(32)), (1).to_bytes(32, "little")
    signature = signer.sign(b"")
    unreduced = (int.from_bytes(signature[32:], "little") + GROUP_ORDER).to_bytes(32, "little")
    assert not ed25519.verify(signer.public_key, b"", signature[:32] + unreduced)
    assert not ed25519.verify(identity, b"", identity + bytes(32))
    assert not ed25519.is_valid_key(identity)


def test_cose_example():
    example = json.loads(vector_path("cose-eddsa/eddsa-examples/eddsa-sig-01.json").read_text())
    data = bytes.fromhex(example["output"]["cbor"])
    protected, _, payload, signature = cbor2.loads(data).value
    message = cose.to_be_signed(protected, payload)
    assert message == bytes.fromhex(example["intermediates"]["ToBeSign_hex"])
    signer = ed25519.SeedSigner(bytes.fromhex(example["input"]["sign0"]["key"]["d_hex"]))
    assert signer.sign(message) == signature
    for outside_our_profile in (data, data[1:]):
        with pytest.raises(DecodeError):
            cose.parse(outside_our_profile, cose.Record)


def test_an_id_covers_what_was_signed_and_not_the_signature():
    signer, other = ed25519.SeedSigner(bytes(32)), ed25519.SeedSigner(b"\1" * 32)
    signed = cose.sign(Hello(bytes(32)), signer)
    unsigned = cose.parse(signed.raw[:-64] + bytes(64), Hello)
    assert unsigned.id == signed.id != cose.sign(signed.record, other).id
    assert signed.is_signed_by(signer.public_key)
    assert not signed.is_signed_by(other.public_key)
    assert not unsigned.is_signed_by(signer.public_key)


@pytest.mark.parametrize("kind", ["inclusion", "consistency"])
def test_merkle_vectors(kind):
    paths = sorted(vector_path(f"merkle-rfc6962/testdata/{kind}").rglob("*.json"))
    assert len(paths) == 98
    for path in paths:
        case = json.loads(path.read_text())
        proof = [b64decode(node or "") for node in case["proof"] or ()]
        valid = not case["wantErr"]
        if kind == "inclusion":
            leaf, root = (b64decode(case[name] or "") for name in ("leafHash", "root"))
            found = merkle.verify_inclusion(leaf, case["leafIdx"], case["treeSize"], proof, root)
        else:
            old, new = (b64decode(case[name] or "") for name in ("root1", "root2"))
            found = merkle.verify_consistency(case["size1"], case["size2"], old, new, proof)
            valid = valid and len(old) == 32  # one valid case has roots that are not hashes
        assert found == valid, path


def split(n):
    return max(2**i for i in range(n) if 2**i < n)


def mth(d):
    if len(d) < 2:
        return sha256(b"\0" + d[0] if d else b"").digest()
    k = split(len(d))
    return sha256(b"\1" + mth(d[:k]) + mth(d[k:])).digest()


def audit_path(m, d):
    if len(d) == 1:
        return []
    k = split(len(d))
    return [*audit_path(m, d[:k]), mth(d[k:])] if m < k else [*audit_path(m - k, d[k:]), mth(d[:k])]


def subproof(m, d, b):
    if m == len(d):
        return [] if b else [mth(d)]
    k = split(len(d))
    if m <= k:
        return [*subproof(m, d[:k], b), mth(d[k:])]
    return [*subproof(m - k, d[k:], False), mth(d[:k])]


def test_merkle_trees_are_those_of_rfc_9162():
    for size in range(35):
        leaves = [b"%d" % index for index in range(size)]
        hashes, root = list(map(merkle.leaf_hash, leaves)), mth(leaves)
        assert merkle.root_of(leaves) == root
        for m in range(size):
            proof = merkle.inclusion_proof(hashes, m)
            assert proof == audit_path(m, leaves)
            fits = [merkle.verify_inclusion(hashes[m], i, size, proof, root) for i in range(size)]
            assert fits == [i == m for i in range(size)]
            proof = subproof(m + 1, leaves, True)
            assert merkle.verify_consistency(m + 1, size, mth(leaves[: m + 1]), root, proof)
            assert not merkle.verify_consistency(m + 1, size, mth(leaves[:m]), root, proof)


FORMATS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}
FORMATS |= {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
FORMATS |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}


def naive_digest(model):
    leaves = []
    for name in sorted(model, key=str.encode):
        tensor = model[name]
        if tensor.dtype == BFLOAT16:
            dtype, code, tensor = "bfloat16", "H", tensor["bfloat16"]
        else:
            dtype, code = tensor.dtype.name, FORMATS[tensor.dtype.name]
        data = struct.pack(f"<{tensor.size}{code}", *tensor.ravel(order="C").tolist())
        chunks = [data[at : at + 2**20] for at in range(0, len(data), 2**20)]
        leaves.append(cbor2.dumps([name, dtype, list(tensor.shape), mth(chunks)]))
    return sha256(cbor2.dumps(["flf/1/model", len(leaves), mth(leaves)])).digest()


@pytest.mark.parametrize("dtype", [*FORMATS, "bfloat16"])
def test_the_model_digest_ignores_memory_layout_and_byte_order(dtype):
    for shape in [(), (0,), (3, 0), (1,), (5,), (2, 3, 4)]:
        numbers = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 99, shape)
        if dtype == "bfloat16":
            tensor = numbers.astype("<u2").view(BFLOAT16)
            forms = []
        else:
            tensor = numbers.astype(dtype)
            forms = [tensor.astype(tensor.dtype.newbyteorder(">"))]
        forms += [tensor, tensor.copy(order="F"), np.stack([tensor, tensor], axis=-1)[..., 0]]
        assert {model_digest({"t": form}) for form in forms} == {naive_digest({"t": tensor})}


@pytest.mark.parametrize("size", [2**17 - 1, 2**17, 2**17 + 1, 3 * 2**17 + 5])
def test_the_model_digest_of_several_chunks(size):
    numbers = np.arange(2.0 * size)
    model = {"b": numbers[::-2], "empty": numbers[:0], "a": numbers.reshape(2, -1).T}
    assert model_digest(model) == naive_digest(model)


def test_names_are_hashed_in_utf8_order_and_only_the_layout_binds_their_order():
    model = {name: np.array(len(name)) for name in ("\U00010000", "b", "\uffff", "aa", "")}
    backwards = dict(reversed(model.items()))
    assert model_digest(model) == model_digest(backwards) == naive_digest(model)
    assert layout_digest(model) != layout_digest(backwards)


def test_any_true_byte_is_hashed_as_one():
    odd = np.array([0, 7], np.uint8).view(bool)
    assert model_digest({"t": odd}) == naive_digest({"t": np.array([False, True])})


def test_models_with_the_same_bytes_have_different_digests():
    zeros = np.zeros(4, np.float32)
    models = [{}, {"a": zeros[:0]}, {"a": zeros}, {"b": zeros}, {"a": zeros[:2], "b": zeros[2:]}]
    models += [{"a": zeros.view(dtype)} for dtype in (np.int32, np.float16, BFLOAT16, np.complex64)]
    models += [{"a": zeros.reshape(2, 2)}, {"a": zeros[:1]}, {"a": zeros[:1].reshape(())}]
    assert len(set(map(model_digest, models))) == len(models)


def test_the_update_digest_binds_the_nonce():
    model, nonce = {"a": np.ones(2)}, bytes(range(16))
    expected = sha256(cbor2.dumps(["flf/1/update", nonce, naive_digest(model)])).digest()
    assert update_digest(nonce, model) == expected


def test_bfloat16_words_are_read_as_numbers():
    assert numeric(np.array([0x3F80, 0xC020], "<u2").view(BFLOAT16)).tolist() == [1, -2.5]


@pytest.mark.parametrize("dtype", [object, "U1", "M8[s]", "V2"])
def test_other_tensor_types_are_refused(dtype):
    with pytest.raises(InputError, match="not supported"):
        model_digest({"t": np.zeros(1, dtype)})


def test_a_record_type_follows_from_its_declaration(monkeypatch):
    monkeypatch.setattr(cose, "RECORD_TYPES", {})

    class Family(cose.Record):
        pass

    class LongName(Family, author="someone"):
        first: Uint
        second: Uint | None = None

    assert {"application/flf.long-name.v1": LongName} == cose.RECORD_TYPES
    assert (LongName.author, LongName(7).encode().hex()) == ("someone", "a10107")
    with pytest.raises(AttributeError):
        LongName(7).first = 8
    signed = cose.sign(LongName(7), ed25519.SeedSigner(bytes(32)))
    assert repr(signed) == f"<long-name {signed.id.hex()[:12]}>"


def test_a_record_that_comes_again_is_verified_once_and_few_are_remembered(monkeypatch):
    monkeypatch.setattr(cose._Shared, "LATEST", 2)
    monkeypatch.setattr(cose, "_SHARED", cose._Shared())
    signer, checks, verify = ed25519.SeedSigner(bytes(32)), [], ed25519.verify
    monkeypatch.setattr(ed25519, "verify", lambda *given: checks.append(given) or verify(*given))
    first = cose.sign(Hello(bytes(32)), signer)
    monkeypatch.setattr(cose._Shared, "RECORD_BYTES", len(first.raw))
    later = [cose.sign(Hello(bytes([byte]) * 32), signer).raw for byte in (1, 2, 3, 4)]
    assert all(cose.parse(first.raw, Hello).is_signed_by(signer.public_key) for _ in range(3))
    assert len(checks) == 1
    assert set(cose._SHARED.by_raw) == {first.raw, *later[2:]}
    assert len({hash(cose.parse(raw, Hello)) for raw in (first.raw, *later)}) == 5


def test_structures_are_equal_by_type_and_value():
    query = api.RoundQuery(bytes(16), 1)
    assert {query, api.RoundQuery.decode(query.encode())} == {query}
    assert query not in (query.replace(round=2), CloseRequest(bytes(16), 1))
    assert repr(query.replace(experiment=b"")) == "RoundQuery(experiment=b'', round=1)"


@pytest.mark.parametrize("key", ["f5", "f93c00", "e1"])
def test_a_key_that_only_equals_a_known_one_is_refused(key):
    assert api.LogQuery.decode(bytes.fromhex("a10103")) == api.LogQuery(3)
    with pytest.raises(DecodeError):
        api.LogQuery.decode(bytes.fromhex(f"a1{key}03"))


def test_a_proof_is_made_only_within_the_tree():
    hashes = [bytes(32)] * 3
    with raises(IndexError, "no leaf 3 in a tree of 3"):
        merkle.inclusion_proof(hashes, 3)


def test_a_map_is_encoded_in_key_order():
    assert cbor.encode({2: 0, 1: 0}).hex() == "a201000200"


def test_text_is_clipped_between_characters():
    assert [clip(text) for text in ("a" * 1025, "a" + "é" * 512)] == ["a" * 1024, "a" + "é" * 511]
