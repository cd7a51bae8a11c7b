"""Time-stamp tokens from an RFC 3161 authority (TIME-2). Few runs use one, so imports are late."""

from functools import lru_cache

from flforensics.records.base import SECOND_US, Reason, RefusedError

PEER = "rfc3161"
MEDIA_TYPE = "application/timestamp-query"
MAX_BYTES = 32_768


def request(subjects: tuple[bytes, ...]) -> bytes:
    """Return a DER `TimeStampReq` for `subjects`. They are fresh already, so it has no nonce."""
    from flforensics.records.timestamp_protocol import encode_request

    return encode_request(b"".join(subjects))


@lru_cache(maxsize=64)
def verified_time_us(response: bytes, subjects: tuple[bytes, ...], root: bytes) -> int:
    """Return the `genTime` of `response`, a `TimeStampResp` for `subjects` under `root`.

    The chain is validated at that time, so a token stays valid after its certificates expire.

    Raises:
        RefusedError: `response` does not meet TIME-2.
    """
    from flforensics.records.timestamp_protocol import verify_response

    try:
        if len(response) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES} bytes")
        return round(verify_response(response, b"".join(subjects), root).timestamp() * SECOND_US)
    except Exception as error:  # the ASN.1 and X.509 parsers raise errors of many types
        message = f"the RFC 3161 token does not hold: {str(error)[:300]}"
        raise RefusedError(Reason.BAD_SIGNATURE, message) from error
