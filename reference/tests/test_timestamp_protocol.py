"""Responses from `openssl ts -reply` get the verdict of `openssl ts -verify` (TIME-2)."""

import ssl
import subprocess
import time
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import permutations

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from deployment import need

from flforensics.records import rfc3161
from flforensics.records.base import SECOND_US, RefusedError

SUBJECTS = (bytes(32), bytes(range(32)))
TIME_STAMPING = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.TIME_STAMPING])
CA = x509.BasicConstraints(True, None)
SIGNATURE_ONLY = x509.KeyUsage(True, *[False] * 8)
UNKNOWN_EXTENSION = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\5\0")
POLICIES = x509.CertificatePolicies([x509.PolicyInformation(x509.ObjectIdentifier("1.2.3"), None)])


@cache
def get_private_key(name, key_type):
    if key_type == "rsa":
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key({"p256": ec.SECP256R1(), "p384": ec.SECP384R1()}[key_type])


class Authority:
    """A root, an intermediate and a signer. Every extension is critical."""

    def __init__(self, directory, key_type="p256", root=(CA,), intermediate=(CA,), days=2):
        self.directory, self.key_type = directory, key_type
        self.certificates = {}
        self.issue_certificate("root", "root", root)
        self.issue_certificate("intermediate", "root", intermediate, days)
        self.issue_certificate("signer", "intermediate", [TIME_STAMPING])
        self.issue_certificate("unrelated", "unrelated", [CA])
        encoding = (Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        key_pem = get_private_key("signer", key_type).private_bytes(*encoding)
        (directory / "signer.key").write_bytes(key_pem)
        (directory / "query").write_bytes(rfc3161.request(SUBJECTS))

    def issue_certificate(self, name, issuer, extensions, days=2):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            *(x509.Name.from_rfc4514_string(f"CN={each}") for each in (issuer, name)),
            get_private_key(name, self.key_type).public_key(),
            1 if name == issuer else 2,  # the serial number
            now - timedelta(days=2),
            now + timedelta(days=days),
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=True)
        certificate = builder.sign(get_private_key(issuer, self.key_type), hashes.SHA256())
        self.certificates[name] = certificate.public_bytes(Encoding.DER)
        (self.directory / f"{name}.pem").write_bytes(certificate.public_bytes(Encoding.PEM))

    def run_openssl(self, arguments):
        need("openssl")
        command = ["openssl", "ts", *arguments.split()]
        return subprocess.run(command, cwd=self.directory, capture_output=True, check=False)

    def create_response(self, chain=("intermediate",), **settings):
        settings = {"signer_digest": "sha256", "ess_cert_id_alg": "sha256", **settings}
        settings |= {"serial": "serial", "default_policy": "1.2.3", "digests": "sha256"}
        lines = ["[tsa]", "default_tsa=tsa", *(f"{k}={v}" for k, v in settings.items())]
        (self.directory / "tsa.cnf").write_text("\n".join(lines) + "\n")
        chain_pem = b"".join((self.directory / f"{name}.pem").read_bytes() for name in chain)
        (self.directory / "chain.pem").write_bytes(chain_pem)
        options = "-config tsa.cnf -queryfile query -signer signer.pem -inkey signer.key"
        result = self.run_openssl(f"-reply {options} {'-chain chain.pem' if chain else ''}")
        assert result.returncode == 0, result.stderr
        return result.stdout

    def is_valid_for_openssl(self, response, root):
        (self.directory / "response").write_bytes(response)
        arguments = f"-verify -queryfile query -in response -CAfile {root}.pem -partial_chain"
        return self.run_openssl(arguments).returncode == 0

    def assert_valid(self, response, root="root"):
        assert self.is_valid_for_openssl(response, root)
        time_us = rfc3161.verified_time_us(response, SUBJECTS, self.certificates[root])
        assert abs(time_us / SECOND_US - time.time()) < 600

    def assert_invalid(self, response, message, root="root"):
        assert not self.is_valid_for_openssl(response, root)
        with pytest.raises(RefusedError, match=message):
            rfc3161.verified_time_us(response, SUBJECTS, self.certificates[root])


def set_status(response, status):
    return response.replace(b"\x30\x03\x02\x01\x00", b"\x30\x03\x02\x01" + bytes([status]), 1)


@pytest.mark.parametrize("key_type", ["p256", "p384", "rsa"])
@pytest.mark.parametrize(
    "settings",
    [
        {"ess_cert_id_alg": "sha1"},
        {"ess_cert_id_alg": "sha1", "ess_cert_id_chain": "yes", "signer_digest": "sha384"},
        {"ess_cert_id_alg": "sha512", "ess_cert_id_chain": "yes", "signer_digest": "sha512"},
        {"tsa_name": "yes", "ordering": "yes", "accuracy": "secs:1, millisecs:5"},
        {"clock_precision_digits": 6},
    ],
)
def test_algorithms_and_optional_fields_are_accepted(tmp_path, key_type, settings):
    authority = Authority(tmp_path, key_type)
    authority.assert_valid(authority.create_response(**settings))


def test_every_certificate_order_is_accepted(tmp_path):
    authority = Authority(tmp_path)
    response = authority.create_response(["intermediate", "root", "unrelated"])
    certificates = authority.certificates.values()
    original = b"".join(sorted(certificates, key=response.rindex))
    assert response.count(original) == 1
    for order in permutations(certificates):
        authority.assert_valid(response.replace(original, b"".join(order)))


def test_an_absent_intermediate_must_be_the_trust_anchor(tmp_path):
    authority = Authority(tmp_path)
    response = authority.create_response(chain=())
    authority.assert_invalid(response, "validation failed")
    authority.assert_valid(response, root="intermediate")


def test_an_embedded_root_is_not_a_trust_anchor(tmp_path):
    authority = Authority(tmp_path)
    response = authority.create_response(["intermediate", "root", "unrelated"])
    authority.assert_invalid(response, "validation failed", root="unrelated")


def test_only_the_granted_statuses_are_accepted(tmp_path):
    authority = Authority(tmp_path)
    response = authority.create_response()
    authority.assert_valid(set_status(response, 1))
    authority.assert_invalid(set_status(response, 2), "status is 2, expected 0 or 1")


@pytest.mark.parametrize("extension", [TIME_STAMPING, POLICIES])
def test_usual_critical_extensions_of_an_intermediate_are_accepted(tmp_path, extension):
    authority = Authority(tmp_path, intermediate=[CA, extension])
    authority.assert_valid(authority.create_response())


@pytest.mark.parametrize(
    "changes",
    [
        {"intermediate": [x509.BasicConstraints(False, None)]},
        {"intermediate": []},
        {"intermediate": [CA, SIGNATURE_ONLY]},
        {"intermediate": [CA, UNKNOWN_EXTENSION]},
        {"root": [x509.BasicConstraints(True, 0)]},
        {"days": -1},
    ],
)
def test_an_invalid_certification_path_is_refused(tmp_path, changes):
    authority = Authority(tmp_path, **changes)
    authority.assert_invalid(authority.create_response(), "validation failed")


@pytest.mark.parametrize("ess_cert_id_alg", ["sha1", "sha256"])
def test_another_certificate_for_the_signers_key_is_refused(tmp_path, ess_cert_id_alg):
    authority = Authority(tmp_path, "rsa")
    response = authority.create_response(ess_cert_id_alg=ess_cert_id_alg)
    original = authority.certificates["signer"]
    authority.issue_certificate("signer", "intermediate", [TIME_STAMPING], days=3)
    substituted = response.replace(original, authority.certificates["signer"])
    authority.assert_invalid(substituted, "that its ESSCertID names is not in it")


def test_a_modified_time_or_signature_is_refused(tmp_path):
    authority = Authority(tmp_path)
    response = authority.create_response()
    last_digit = response.index(b"\x18\x0f20") + 15  # of genTime
    for index, message in ((last_digit, "message-digest"), (-1, "signature is invalid")):
        modified = bytearray(response)
        modified[index] ^= 1
        authority.assert_invalid(bytes(modified), message)


def test_issuer_name_in_latin_1_teletex_is_accepted(tmp_path):
    need("openssl")
    authority = Authority(tmp_path)
    (tmp_path / "req.cnf").write_text("[req]\ndistinguished_name=req\nstring_mask=default\n")
    request = "openssl req -x509 -config req.cnf -utf8 -nodes -newkey rsa:2048"
    for options in (
        "-subj /CN=Zürich -keyout root.key -out root.pem -addext basicConstraints=CA:true",
        "-subj /CN=signer -keyout signer.key -out signer.pem -CA root.pem -CAkey root.key "
        "-addext extendedKeyUsage=critical,timeStamping",
    ):
        command = f"{request} {options}".split()
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    root = ssl.PEM_cert_to_DER_cert((tmp_path / "root.pem").read_text())
    assert b"\x14\x06Z\xfcrich" in root
    authority.certificates["root"] = root
    authority.assert_valid(authority.create_response(chain=()))
