import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from flforensics.errors import InputError, StoreError
from flforensics.roles.authority import default_terms
from flforensics.roles.registry import Registry
from flforensics.roles.storage import MemoryStore
from flforensics.stores.config import Config, read_config
from flforensics.stores.encrypted import EncryptedStore
from flforensics.stores.files import write_bundle
from flforensics.stores.founding import found, pseudonyms
from flforensics.stores.keys import KeyFolder, read_public_key, write_secret
from flforensics.stores.sqlite import SqliteStore, StoreBusyError
from flforensics.wire.ed25519 import SeedSigner, key_id

SECRET = bytes(32)
URL = "[services]\ntime = "


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a b?#é" / "store.db"


@pytest.fixture
def disk(path):
    with closing(SqliteStore(path)) as store:
        yield store


@pytest.fixture(params=["memory", "sqlite", "encrypted"])
def store(request, disk):
    stores = {"memory": MemoryStore(), "sqlite": disk, "encrypted": EncryptedStore(disk, SECRET)}
    return stores[request.param]


def test_put_get_and_delete(store):
    store.put(b"a", b"old")
    store.put(b"a", b"")
    assert (store.get(b"a"), store.get(b"b")) == (b"", None)
    store.delete(b"a")
    assert store.get(b"a") is None


def test_a_failed_transaction_leaves_nothing_even_of_an_inner_one(store):
    store.put(b"a", b"1")
    store.put(b"b", b"2")
    with pytest.raises(KeyboardInterrupt), store.transaction():
        store.put(b"a", b"changed")
        store.delete(b"b")
        with store.transaction():
            store.put(b"c", b"3")
        raise KeyboardInterrupt
    assert list(store.scan(b"")) == [(b"a", b"1"), (b"b", b"2")]


@pytest.mark.parametrize("count", [256, 600])
def test_a_scan_gives_every_row_with_the_prefix_in_order(store, count):
    keys = [b"a", b"a\xff", b"a\xff\xff", b"c", b"\xff", b"\xff\xff\1"]
    keys += [b"b" + bytes(length) for length in range(count)]
    with store.transaction():
        for key in reversed(keys):
            store.put(key, key)
    for prefix in (b"", b"a", b"a\xff", b"b", b"d", b"\xff", b"\xff\xff"):
        assert list(store.scan(prefix)) == [(k, k) for k in sorted(keys) if k.startswith(prefix)]


def test_a_killed_process_keeps_what_it_committed_and_frees_the_store(path):
    script = """
import os, pathlib, sys
from flforensics.stores.sqlite import SqliteStore
store = SqliteStore(pathlib.Path(sys.argv[1]))
store.put(b"kept", b"1")
with store.transaction():
    store.put(b"lost", bytes(1 << 22))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -9
    with closing(SqliteStore(path)) as store:
        assert list(store.scan(b"")) == [(b"kept", b"1")]


def test_a_second_owner_is_refused(disk, path):
    with pytest.raises(StoreBusyError):
        SqliteStore(path)


def test_an_owner_that_cannot_open_the_store_does_not_keep_it_locked(path):
    path.mkdir(parents=True)
    with pytest.raises(StoreError):
        SqliteStore(path)
    path.rmdir()
    with closing(SqliteStore(path)) as store:
        assert store.get(b"a") is None


def test_a_reader_sees_one_snapshot_and_cannot_write(disk, path):
    disk.put(b"a", b"1")
    with closing(SqliteStore(path, "reader")) as reader:
        disk.put(b"a", b"2")
        assert reader.get(b"a") == b"1"
        with pytest.raises(StoreError):
            reader.put(b"b", b"")


def test_processes_that_share_a_new_store_take_turns(path):
    script = """
import pathlib, sys
from flforensics.stores.sqlite import SqliteStore
print(flush=True)
for line in sys.stdin:
    store = SqliteStore(pathlib.Path(sys.argv[1], line.strip()), "shared")
    with store.transaction():
        store.put(b"count", (store.get(b"count") or b"") + b"x")
    store.close()
    print(flush=True)
"""
    command, pipe = [sys.executable, "-c", script, path], subprocess.PIPE
    options = {"stdin": pipe, "stdout": pipe, "bufsize": 0}
    with subprocess.Popen(command, **options) as a, subprocess.Popen(command, **options) as b:
        assert a.stdout.readline() and b.stdout.readline()
        for index in range(200):
            for process in (a, b):
                process.stdin.write(b"%d.db\n" % index)
            assert a.stdout.readline() and b.stdout.readline()
            with closing(SqliteStore(path / f"{index}.db", "reader")) as store:
                assert store.get(b"count") == b"xx"


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "text.db").write_bytes(b"not a database" * 99)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE t(x)")
    for file in (tmp_path / "text.db", tmp_path / "other.db"):
        before = file.read_bytes()
        with pytest.raises(StoreError):
            SqliteStore(file)
        assert file.read_bytes() == before
    with pytest.raises(StoreError):
        SqliteStore(tmp_path / "absent.db", "reader")


def test_encryption_uses_a_fresh_nonce_and_leaves_nothing_in_clear(disk, path):
    nonces = set()
    for _ in range(5):
        EncryptedStore(disk, SECRET).put(b"key", b"confidential")
        nonces.add(disk.get(b"key")[:12])
    assert len(nonces) == 5
    on_disk = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert disk.get(b"key") in on_disk and b"confidential" not in on_disk


def test_a_moved_changed_or_cut_record_and_a_wrong_key_are_noticed(disk):
    store = EncryptedStore(disk, SECRET)
    store.put(b"1", b"value")
    sealed = disk.get(b"1")
    with pytest.raises(StoreError):
        EncryptedStore(disk, b"\1" * 32).get(b"1")
    flipped = sealed[:-1] + bytes([sealed[-1] ^ 1])
    for key, value in [(b"2", sealed), (b"1", flipped), (b"1", sealed[:5])]:
        disk.put(key, value)
        with pytest.raises(StoreError):
            store.get(key)
        with pytest.raises(StoreError):
            list(store.scan(key))


def test_secrets_are_private_and_never_overwritten(path):
    write_secret(path, b"first")
    with pytest.raises(FileExistsError):
        write_secret(path, b"second")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"first", 0o600)


def test_a_key_folder_finds_a_key_by_its_id(tmp_path):
    public_key = KeyFolder(tmp_path).generate().public_key
    assert KeyFolder(tmp_path).get(key_id(public_key)).public_key == public_key
    assert KeyFolder(tmp_path).get(bytes(16)) is None
    [file] = tmp_path.iterdir()
    with pytest.raises(InputError, match="public key"):
        read_public_key(file)
    file.write_text("damaged")
    with pytest.raises(InputError, match="private key"):
        KeyFolder(tmp_path).get(key_id(public_key))


def test_a_key_under_another_keys_name_never_signs(tmp_path):
    KeyFolder(tmp_path).generate()
    [file] = tmp_path.iterdir()
    file.rename(file.with_stem(bytes(16).hex()))
    with pytest.raises(InputError, match="another key"):
        KeyFolder(tmp_path).get(bytes(16))


def test_a_federation_is_founded_once(tmp_path):
    federation = found(tmp_path, pseudonyms(2), default_terms(), port=20000)
    with federation.party("registry", "reader") as means:
        assert {"client-0", "client-1", "server"} < Registry(means).directory.parties.keys()
    with pytest.raises(InputError, match="never overwritten"):
        found(tmp_path, pseudonyms(2), default_terms(), port=20000)
    assert read_public_key(tmp_path / "trust.pub") == federation.authority


def test_a_failed_founding_leaves_the_folder_empty(tmp_path):
    with pytest.raises(InputError):
        found(tmp_path, pseudonyms(1), default_terms().replace(quorum=1), port=20000)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("clients", [0, -1, 65_537, [], ["Ada", "ADA"], ["x" * 1025], ["\ud800"]])
def test_bad_rosters(clients):
    with pytest.raises(InputError):
        pseudonyms(clients)


def test_a_bundle_is_written_whole_and_never_over_another(tmp_path):
    ours, theirs = (SeedSigner(os.urandom(32)).public_key for _ in range(2))
    good = ("server", lambda stream: stream.write(b"first"))
    with pytest.raises(ZeroDivisionError):
        write_bundle(tmp_path, ours, [good, ("witness", lambda _: 1 / 0)])
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    [written] = write_bundle(tmp_path, ours, [good])
    with pytest.raises(InputError, match=r"already holds server\.flf"):
        write_bundle(tmp_path, ours, [good])
    written.unlink()
    with pytest.raises(InputError, match="another authority"):
        write_bundle(tmp_path, theirs, [good])


def test_a_config_round_trips_with_or_without_a_byte_order_mark(tmp_path):
    config = Config(clients=["a", "b"], services={"time": "https://time.example:8443"})
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / "flf.toml").write_text(config.dumps(), encoding)
        assert read_config(tmp_path / "flf.toml") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("url =", "not TOML"),
        ("\xff", "not TOML"),
        ("services = 5", "services must be of type table"),
        (URL + "5", "services.time must be of type str"),
        (URL + '"127.0.0.1:20000"', "must look like"),
        (URL + '"http://127.0.0.1:99999"', "must look like"),
        (URL + '"http://127.0.0.1:20000?x"', "must look like"),
        (URL + '"http://127.0.0.1:20000\\n"', "must look like"),
        (URL + '"http://example.invalid:20000"', "must start with https"),
        ("[serve]\ntls_crt = 'a'", "did you mean 'tls_cert'"),
        ("[serve]\ntls_cert = 'a'", "both tls_cert and tls_key"),
        ("[serve]\nlisten = '0.0.0.0'", "HOST:PORT"),
        ("[serve]\nrate_per_s = 0", "at least 1"),
        ("format = 2", "format 1 only"),
        ("patience = 1", "did you mean 'patience_s'"),
        *[(f"patience_s = {bad}", "patience_s") for bad in ("-1", "nan", "inf", "true")],
        ('clients = "a"', "type list"),
        ('clients = ["../a"]', "pseudonyms"),
        ('clients = ["a", "a"]', "twice"),
        ("server = 1", "type str"),
    ],
)
def test_config_errors_say_what_is_wrong(tmp_path, text, message):
    (tmp_path / "flf.toml").write_text(text, "latin-1")
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "flf.toml")
