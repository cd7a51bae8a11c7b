"""A key on a SoftHSM token, in a process whose application uses the same token."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOFTHSM = Path("/usr/lib/softhsm/libsofthsm2.so")
pytest.importorskip("pkcs11")
pytestmark = pytest.mark.skipif(
    not (SOFTHSM.exists() and shutil.which("softhsm2-util")), reason="softhsm2 is not installed"
)

PRELUDE = f"""
import ctypes, os, pkcs11
from pathlib import Path
from flforensics.stores.keys import KeyFolder, Token
from flforensics.wire import ed25519

MODULE = {str(SOFTHSM)!r}

def log_in(module=MODULE):
    return pkcs11.lib(module).get_token(token_label="flf").open(user_pin="4711")

def generate_key(module=MODULE):
    return KeyFolder(Path("keys")).generate(Token(module, "flf"))

def assert_signs(signer):
    assert ed25519.verify(signer.public_key, b"message", signer.sign(b"message"))

def count_private_keys(session):
    query = {{pkcs11.Attribute.CLASS: pkcs11.ObjectClass.PRIVATE_KEY}}
    return len(list(session.get_objects(query)))
"""

APPLICATIONS = {
    "cached_update_is_decrypted_by_another_signer_object": """
from flforensics.roles.party import Means
from flforensics.roles.storage import MemoryStore
from flforensics.roles.update_cache import Held, UpdateCache

def open_cache(store):
    keyring = KeyFolder(Path("keys")).get
    return UpdateCache(Means("client-0", bytes(32), keyring, store, lambda: 0, os.urandom))

key_id = ed25519.key_id(generate_key().public_key)
store, entry = MemoryStore(), Held(bytes(16), 1, 1, 0, 1)
open_cache(store).put_update(entry, [b"private weights"], key_id)
assert not any(b"private weights" in value for value in store.rows.values())
assert open_cache(store).get_update(entry) == [b"private weights"]
""",
    "logged_in_first": """
with log_in() as session:
    signer = generate_key()
    del os.environ["FLF_PKCS11_PIN"]
    assert_signs(signer)
    assert count_private_keys(session) == 1
os.environ["FLF_PKCS11_PIN"] = "4711"
assert_signs(signer)
""",
    "logs_in_between_signatures": """
signer = generate_key()
with log_in() as session:
    assert count_private_keys(session) == 1
assert_signs(signer)
""",
    "loaded_through_symlink": """
with log_in(os.path.abspath("link.so")) as session:
    assert_signs(generate_key())
    assert count_private_keys(session) == 1
""",
    "two_keys_with_different_module_paths": """
for signer in [generate_key(os.path.abspath("link.so")), generate_key()]:
    assert_signs(signer)
""",
    "initialized_by_another_binding": """
library = ctypes.CDLL(MODULE)
assert library.C_Initialize(None) == 0
assert_signs(generate_key())
assert library.C_Finalize(None) == 0
""",
}


@pytest.mark.parametrize("application", APPLICATIONS)
def test_token_key_signs_and_application_keeps_its_login(application, tmp_path, monkeypatch):
    """Each case has its own process, since a library is initialized once for each process."""
    monkeypatch.chdir(tmp_path)
    Path("tokens").mkdir()
    Path("link.so").symlink_to(SOFTHSM)
    Path("hsm.conf").write_text(f"directories.tokendir = {tmp_path / 'tokens'}\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "hsm.conf"))
    monkeypatch.setenv("FLF_PKCS11_PIN", "4711")
    command = "softhsm2-util --init-token --free --label flf --pin 4711 --so-pin 0815"
    subprocess.run(command.split(), check=True, capture_output=True)
    script = PRELUDE + APPLICATIONS[application]
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
