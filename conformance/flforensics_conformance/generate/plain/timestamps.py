"""RFC 3161 responses that come out the same each time: fixed keys, and ECDSA by RFC 6979."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

SEQUENCE, SET, INTEGER, OCTETS, FIRST = 0x30, 0x31, 0x02, 0x04, 0xA0
# Object identifiers, with their DER heads.
SIGNED_DATA = bytes.fromhex("06092a864886f70d010702")
TST_INFO = bytes.fromhex("060b2a864886f70d0109100104")
CONTENT_TYPE = bytes.fromhex("06092a864886f70d010903")
MESSAGE_DIGEST = bytes.fromhex("06092a864886f70d010904")
SIGNING_CERTIFICATE_V2 = bytes.fromhex("060b2a864886f70d010910022f")
SIGNING_CERTIFICATE_V1 = bytes.fromhex("060b2a864886f70d010910020c")
# By a signer's hash: that hash, its identifier, and the identifier of ECDSA with it.
SIGNER_HASHES = {
    "sha1": (hashes.SHA1(), "06052b0e03021a", "06072a8648ce3d0401"),
    "sha224": (hashes.SHA224(), "0609608648016503040204", "06082a8648ce3d040301"),
    "sha256": (hashes.SHA256(), "0609608648016503040201", "06082a8648ce3d040302"),
}
POLICY = bytes.fromhex("06032a0304")
HASHES = {
    name: bytes.fromhex(f"06096086480165030402{number:02x}")
    for number, name in enumerate(("sha256", "sha384", "sha512"), start=1)
}
VALID_FROM, VALID_UNTIL = datetime(2027, 1, 10, tzinfo=UTC), datetime(2027, 1, 20, tzinfo=UTC)


def _der(tag: int, *parts: bytes) -> bytes:
    size = len(content := b"".join(parts))
    length = size.to_bytes(-(-size.bit_length() // 8))
    return bytes([tag, size] if size < 128 else [tag, 0x80 | len(length), *length]) + content


def _small(number: int) -> bytes:
    return _der(INTEGER, bytes([number]))


def _key(name: str) -> ec.EllipticCurvePrivateKey:
    secret = int.from_bytes(hashlib.sha256(name.encode()).digest()[:31])
    return ec.derive_private_key(secret, ec.SECP256R1())


@cache
def _certificate(name: str, issuer: str) -> x509.Certificate:
    subject, by = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, issuer))
    builder = x509.CertificateBuilder(by, subject, _key(name).public_key(), 1 + (name != issuer))
    is_ca = name in (issuer, "intermediate")
    builder = builder.not_valid_before(VALID_FROM).not_valid_after(VALID_UNTIL)
    builder = builder.add_extension(x509.BasicConstraints(is_ca, None), critical=True)
    if name == "stamper":
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.TIME_STAMPING])
        builder = builder.add_extension(usage, critical=True)
    return builder.sign(_key(issuer), hashes.SHA256(), ecdsa_deterministic=True)


def root(name: str = "root") -> bytes:
    return _certificate(name, name).public_bytes(Encoding.DER)


def response(
    message: bytes,
    time_us: int,
    signer: str = "stamper",
    issuer: str = "root",
    algorithm: str = "sha256",
    status: int = 0,
    chain: Sequence[tuple[str, str]] = (),
    signer_index: int = 0,
    ess_hash: str | None = "sha256",
    ess_subject: str | None = None,
    signer_hash: str = "sha256",
) -> bytes:
    """Only a signer named `stamper` has a certificate for time stamping.

    `chain` has the subject and issuer of further certificates, among which the signer's is at
    `signer_index`. The ESSCertID is the `ess_hash` of the certificate of `ess_subject`, which is
    by default the signer.
    """
    hash_algorithm, hash_oid, ecdsa_oid = SIGNER_HASHES[signer_hash]
    certificate, hash_id = _certificate(signer, issuer), _der(SEQUENCE, bytes.fromhex(hash_oid))
    encoded = certificate.public_bytes(Encoding.DER)
    hashed = _der(OCTETS, hashlib.new(algorithm, message).digest())
    imprint = _der(SEQUENCE, _der(SEQUENCE, HASHES[algorithm]), hashed)
    time = f"{datetime.fromtimestamp(time_us // 10**6, UTC):%Y%m%d%H%M%SZ}".encode()
    info = _der(SEQUENCE, _small(1), POLICY, imprint, _small(1), _der(0x18, time))
    certificates = [_certificate(*names).public_bytes(Encoding.DER) for names in chain]
    certificates.insert(signer_index, encoded)
    ess_attributes = []
    if ess_hash is not None:
        named = _certificate(ess_subject or signer, issuer).public_bytes(Encoding.DER)
        certificate_id = _der(SEQUENCE, _der(OCTETS, hashlib.new(ess_hash, named).digest()))
        oid = SIGNING_CERTIFICATE_V1 if ess_hash == "sha1" else SIGNING_CERTIFICATE_V2
        ess_attributes.append((oid, _der(SEQUENCE, _der(SEQUENCE, certificate_id))))
    attributes = sorted(
        _der(SEQUENCE, kind, _der(SET, value))
        for kind, value in (
            (CONTENT_TYPE, TST_INFO),
            (MESSAGE_DIGEST, _der(OCTETS, hashlib.new(signer_hash, info).digest())),
            *ess_attributes,
        )
    )
    ecdsa = ec.ECDSA(hash_algorithm, deterministic_signing=True)
    signature = _der(OCTETS, _key(signer).sign(_der(SET, *attributes), ecdsa))
    who = _der(SEQUENCE, certificate.issuer.public_bytes(), _small(certificate.serial_number))
    signed = (_der(FIRST, *attributes), _der(SEQUENCE, bytes.fromhex(ecdsa_oid)), signature)
    signers = _der(SET, _der(SEQUENCE, _small(1), who, hash_id, *signed))
    content = _der(SEQUENCE, TST_INFO, _der(FIRST, _der(OCTETS, info)))
    data = _der(
        SEQUENCE, _small(3), _der(SET, hash_id), content, _der(FIRST, *certificates), signers
    )
    token = _der(SEQUENCE, SIGNED_DATA, _der(FIRST, data))
    return _der(SEQUENCE, _der(SEQUENCE, _small(status)), token)
