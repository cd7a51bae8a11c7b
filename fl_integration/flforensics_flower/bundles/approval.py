"""An operator's approval of one bundle, in the forms that Flower reads."""

import base64
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from flforensics.errors import InputError
from flforensics_flower.bundles.bundle import Bundle

_OPENSSH = (serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)


@dataclass(frozen=True)
class Approval:
    """Flower fixes the first three names. It ignores `public_key`, and uses the node's list."""

    public_key_id: str
    signed_at: int
    signature: str
    public_key: str

    def dumps(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def trusted_line(self) -> str:
        """One line of the YAML file for `--trusted-entities`."""
        return f"{json.dumps(self.public_key_id)}: {json.dumps(self.public_key)}\n"


def _signed_bytes(bundle: Bundle, signed_at: int) -> bytes:
    return signed_at.to_bytes(8, "big") + bundle.digest


def approve(bundle: Bundle) -> Approval:
    key, now = Ed25519PrivateKey.generate(), int(time.time())
    public = key.public_key()
    # The SuperLink keeps one signature for each id, so two operators' ids must differ.
    name = f"{bundle.spec} sha256:{bundle.digest.hex()} key:{public.public_bytes_raw()[:8].hex()}"
    signature = base64.urlsafe_b64encode(key.sign(_signed_bytes(bundle, now))).decode()
    return Approval(name, now, signature, public.public_bytes(*_OPENSSH).decode())


def read_approval(path: Path, bundle: Bundle) -> Approval:
    """Catches a mix-up before a run does. The check that protects a client is its SuperNode's."""
    try:
        approval = Approval(**json.loads(path.read_bytes()))
        key = serialization.load_ssh_public_key(approval.public_key.encode())
        if not isinstance(key, Ed25519PublicKey) or not isinstance(approval.public_key_id, str):
            raise TypeError
        signature = base64.urlsafe_b64decode(approval.signature)
        key.verify(signature, _signed_bytes(bundle, approval.signed_at))
    except InvalidSignature as error:
        raise InputError(f"{path} approves another bundle than this one") from error
    except (AttributeError, OverflowError, TypeError, UnsupportedAlgorithm, ValueError) as error:
        raise InputError(f"{path} is not an approval from `flf bundle approve`") from error
    return approval
