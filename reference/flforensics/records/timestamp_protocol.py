"""The messages of RFC 3161, with the CMS rules of RFC 5652 and the ESS rules of RFC 5816.

`pyasn1` decodes, `cryptography` verifies the signature, and OpenSSL validates the path. The
certificates in a response are an unordered, untrusted set: only the caller's root is trusted.
"""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID
from OpenSSL import crypto
from pyasn1.codec.der import decoder, encoder
from pyasn1.type import univ
from pyasn1_modules import rfc2634, rfc3161, rfc3279, rfc4055, rfc5035, rfc5280, rfc5480, rfc5652

GRANTED, GRANTED_WITH_MODS = 0, 1
_HASHES: dict[Any, hashes.HashAlgorithm] = {
    rfc4055.id_sha256: hashes.SHA256(),
    rfc4055.id_sha384: hashes.SHA384(),
    rfc4055.id_sha512: hashes.SHA512(),
}
# Some authorities still sign with these, which OpenSSL accepts. An imprint must not use them.
_SIGNER_HASHES = {**_HASHES, rfc4055.id_sha1: hashes.SHA1(), rfc4055.id_sha224: hashes.SHA224()}
# By hash: the signature algorithms that agree with it (RFC 5754, section 3).
_RSA_ALGORITHMS = {
    "sha1": (rfc4055.rsaEncryption, rfc3279.sha1WithRSAEncryption),
    "sha224": (rfc4055.rsaEncryption, rfc4055.sha224WithRSAEncryption),
    "sha256": (rfc4055.rsaEncryption, rfc4055.sha256WithRSAEncryption),
    "sha384": (rfc4055.rsaEncryption, rfc4055.sha384WithRSAEncryption),
    "sha512": (rfc4055.rsaEncryption, rfc4055.sha512WithRSAEncryption),
}
_ECDSA_ALGORITHMS = {
    "sha1": (rfc5480.id_ecPublicKey, rfc3279.ecdsa_with_SHA1),
    "sha224": (rfc5480.id_ecPublicKey, rfc5480.ecdsa_with_SHA224),
    "sha256": (rfc5480.id_ecPublicKey, rfc5480.ecdsa_with_SHA256),
    "sha384": (rfc5480.id_ecPublicKey, rfc5480.ecdsa_with_SHA384),
    "sha512": (rfc5480.id_ecPublicKey, rfc5480.ecdsa_with_SHA512),
}


def encode_request(message: bytes) -> bytes:
    """Return a `TimeStampReq` for the SHA-256 of `message` that asks for the certificates."""
    request = rfc3161.TimeStampReq()
    request["version"], request["certReq"] = 1, True
    request["messageImprint"]["hashAlgorithm"]["algorithm"] = rfc4055.id_sha256
    request["messageImprint"]["hashAlgorithm"]["parameters"] = encoder.encode(univ.Null(""))
    request["messageImprint"]["hashedMessage"] = hashlib.sha256(message).digest()
    return bytes(encoder.encode(request))


def verify_response(response: bytes, message: bytes, root: bytes) -> datetime:
    """Return the `genTime` of the `TimeStampResp` for `message`, under the certificate `root`.

    Raises:
        ValueError: A check fails. The libraries raise their own errors for malformed input.
    """
    # 1. The status, and one SignedData around a TSTInfo (RFC 3161, section 2.4.2).
    decoded = _decode(response, rfc3161.TimeStampResp())
    status, token = int(decoded["status"]["status"]), decoded["timeStampToken"]
    _require(status in (GRANTED, GRANTED_WITH_MODS), f"status is {status}, expected 0 or 1")
    _require(token["contentType"] == rfc5652.id_signedData, "contentType is not id-signedData")
    signed_data = _decode(token["content"], rfc5652.SignedData())
    encapsulated = signed_data["encapContentInfo"]
    _require(encapsulated["eContentType"] == rfc3161.id_ct_TSTInfo, "eContentType is not TSTInfo")
    content = bytes(encapsulated["eContent"])
    signer_count = len(signed_data["signerInfos"])
    _require(signer_count == 1, f"it has {signer_count} signers, expected 1")
    [signer_info] = signed_data["signerInfos"]
    # 2. The signature, by the certificate that the signed attributes name.
    certificates = [
        encoder.encode(choice["certificate"])
        for choice in signed_data["certificates"]
        if choice.getName() == "certificate"
    ]
    signer = _find_signer(signer_info, certificates)
    _verify_signature(signer_info, signer, content)
    # 3. The imprint.
    info = _decode(content, rfc3161.TSTInfo())
    _require(info["version"] == 1, f"the TSTInfo has version {int(info['version'])}, expected 1")
    imprint = info["messageImprint"]
    imprint_hash = _get_hash(imprint["hashAlgorithm"], _HASHES)
    expected_digest = hashlib.new(imprint_hash.name, message).digest()
    _require(bytes(imprint["hashedMessage"]) == expected_digest, "the imprint is of other bytes")
    # 4. The certification path, at the token's own time.
    gen_time = _parse_time(str(info["genTime"]))
    _check_key_usage(signer)
    _verify_path(signer, certificates, root, gen_time)
    return gen_time


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _decode(encoded: Any, schema: Any) -> Any:
    value, remainder = decoder.decode(bytes(encoded), asn1Spec=schema)
    _require(not remainder, f"{len(remainder)} bytes follow the {type(schema).__name__}")
    return value


def _parse_time(text: str) -> datetime:
    """`YYYYMMDDhhmmss[.s...]Z` is ISO 8601's basic format without the separator."""
    _require(text.endswith("Z"), f"genTime is {text!r}, expected UTC")
    return datetime.fromisoformat(f"{text[:8]}T{text[8:]}")


def _get_hash(identifier: Any, allowed: Mapping[Any, hashes.HashAlgorithm]) -> hashes.HashAlgorithm:
    oid, names = identifier["algorithm"], ", ".join(each.name for each in allowed.values())
    _require(oid in allowed, f"the hash algorithm is {oid}, expected one of {names}")
    return allowed[oid]


def _get_attribute(signer_info: Any, oid: Any, schema: Any) -> Any:
    """Return the signed attribute's value, or `None`. RFC 5652, section 11, allows only one."""
    attributes = (each for each in signer_info["signedAttrs"] if each["attrType"] == oid)
    values = [value for attribute in attributes for value in attribute["attrValues"]]
    _require(len(values) <= 1, f"the attribute {oid} has {len(values)} values, expected 1")
    return _decode(values[0], schema) if values else None


def _find_signer(signer_info: Any, certificates: list[bytes]) -> x509.Certificate:
    """The first ESSCertID of each version present must be the signer's (RFC 5816, section 2.2)."""
    digests = []
    for oid, schema in (
        (rfc2634.id_aa_signingCertificate, rfc2634.SigningCertificate()),
        (rfc5035.id_aa_signingCertificateV2, rfc5035.SigningCertificateV2()),
    ):
        if (attribute := _get_attribute(signer_info, oid, schema)) is not None:
            certificate_id = attribute["certs"][0]
            is_v1 = oid == rfc2634.id_aa_signingCertificate
            hash_name = (
                "sha1" if is_v1 else _get_hash(certificate_id["hashAlgorithm"], _SIGNER_HASHES).name
            )
            digests.append((hash_name, bytes(certificate_id["certHash"])))
    _require(bool(digests), "it has no SigningCertificate or SigningCertificateV2 attribute")
    for encoded in certificates:
        if all(hashlib.new(name, encoded).digest() == digest for name, digest in digests):
            signer = x509.load_der_x509_certificate(encoded)
            _require(_is_identified(signer, signer_info["sid"]), "sid and ESSCertID disagree")
            return signer
    raise ValueError("the certificate that its ESSCertID names is not in it")


def _is_identified(certificate: x509.Certificate, signer_id: Any) -> bool:
    if signer_id.getName() == "subjectKeyIdentifier":
        extension = certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
        return extension.value.digest == bytes(signer_id["subjectKeyIdentifier"])
    named = signer_id["issuerAndSerialNumber"]
    # `certificate.issuer` raises on a TeletexString that is not UTF-8, which OpenSSL accepts.
    fields = _decode(certificate.tbs_certificate_bytes, rfc5280.TBSCertificate())
    return all(
        encoder.encode(named[field]) == encoder.encode(fields[field])
        for field in ("issuer", "serialNumber")
    )


def _verify_signature(signer_info: Any, signer: x509.Certificate, content: bytes) -> None:
    """RFC 5652, sections 5.4 and 5.6."""
    algorithm = _get_hash(signer_info["digestAlgorithm"], _SIGNER_HASHES)
    content_type = _get_attribute(signer_info, rfc5652.id_contentType, rfc5652.ContentType())
    _require(content_type == rfc3161.id_ct_TSTInfo, "the content-type attribute is not TSTInfo")
    digest = _get_attribute(signer_info, rfc5652.id_messageDigest, rfc5652.MessageDigest())
    matches = digest is not None and bytes(digest) == hashlib.new(algorithm.name, content).digest()
    _require(matches, "the message-digest attribute is not that of the TSTInfo")
    # The signature covers the attributes under the tag of a SET OF, in place of [0].
    signed_bytes = b"\x31" + encoder.encode(signer_info["signedAttrs"])[1:]
    signature, oid = bytes(signer_info["signature"]), signer_info["signatureAlgorithm"]["algorithm"]
    public_key = signer.public_key()
    try:
        if isinstance(public_key, rsa.RSAPublicKey) and oid in _RSA_ALGORITHMS[algorithm.name]:
            public_key.verify(signature, signed_bytes, padding.PKCS1v15(), algorithm)
        elif (
            isinstance(public_key, ec.EllipticCurvePublicKey)
            and oid in _ECDSA_ALGORITHMS[algorithm.name]
        ):
            public_key.verify(signature, signed_bytes, ec.ECDSA(algorithm))
        else:
            raise ValueError(f"the signature algorithm is {oid}, expected ECDSA or PKCS #1 v1.5")
    except InvalidSignature:
        raise ValueError("its signature is invalid") from None


def _check_key_usage(signer: x509.Certificate) -> None:
    """RFC 3161, section 2.3, and RFC 5280, section 4.2.1.12."""
    extensions = {type(extension.value): extension for extension in signer.extensions}
    extended, basic = extensions.get(x509.ExtendedKeyUsage), extensions.get(x509.KeyUsage)
    expected = [ExtendedKeyUsageOID.TIME_STAMPING]
    is_exclusive = extended is not None and extended.critical and list(extended.value) == expected
    _require(is_exclusive, "the signer's extendedKeyUsage is not timeStamping alone and critical")
    may_sign = basic is None or basic.value.digital_signature or basic.value.content_commitment
    _require(may_sign, "the signer's keyUsage lacks digitalSignature and nonRepudiation")


def _verify_path(
    signer: x509.Certificate, certificates: list[bytes], root: bytes, gen_time: datetime
) -> None:
    """RFC 5280, section 6, in which a trust anchor need not be self-signed."""
    store = crypto.X509Store()
    store.add_cert(crypto.load_certificate(crypto.FILETYPE_ASN1, root))
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
    store.set_time(gen_time)
    untrusted = [crypto.load_certificate(crypto.FILETYPE_ASN1, each) for each in certificates]
    context = crypto.X509StoreContext(store, crypto.X509.from_cryptography(signer), untrusted)
    try:
        context.verify_certificate()
    except crypto.X509StoreContextError as error:
        raise ValueError(f"path validation failed: {error}") from error
