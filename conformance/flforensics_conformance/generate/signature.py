"""Ed25519: which signatures hold (ENC-6), and which keys may be enrolled (ENC-13).

Each forbidden key or R comes with a signature that meets the equation, so that only the rule
against that key or R refuses it.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from flforensics_conformance.generate.plain.edwards import (
    BASE,
    IDENTITY,
    TORSION,
    L,
    P,
    combine,
    encode,
    key_of,
    little,
    sign,
    wide_hash,
    with_y,
)
from flforensics_conformance.generate.plain.hashes import flipped, noise
from flforensics_conformance.vector import Vector

KEY = key_of(noise("signer"))
NONCE = wide_hash(b"nonce") % L
ORDERS = (1, 8, 4, 8, 2, 8, 4, 8)  # of each multiple of TORSION
SIGN_BIT = 1 << 255
# Other encodings of multiples of TORSION. Nobody knows a logarithm of any other point that has one.
ALIASES = {
    "y-is-p-plus-1": (little(P + 1), 0),
    "y-is-p": (little(P), next(i for i in (2, 6) if combine((i, TORSION))[0] % 2 == 0)),
    "identity-with-the-sign-bit": (little(1 | SIGN_BIT), 0),
    "order-2-with-the-sign-bit": (little(P - 1 | SIGN_BIT), 4),
}
OFF_THE_CURVE = little(next(y for y in count(2) if with_y(y) is None))


def _verify(
    name: str, valid: bool, key: bytes, message: bytes, sig: bytes, **working: Any
) -> Vector:
    request = {"op": "ed25519_verify", "public_key": key, "message": message, "signature": sig}
    return Vector(name, ("ENC-6",), not valid, request, {"valid": valid}, working)


def _point(scalar: int, torsion: int) -> bytes:
    return encode(combine((scalar, BASE), (torsion, TORSION)))


def _crafted(
    name: str,
    valid: bool,
    key: tuple[int, int],
    r: tuple[int, int],
    *,
    key_bytes: bytes | None = None,
    r_bytes: bytes | None = None,
    fits: Callable[[int, int], bool] = lambda rest, _: rest == 0,
) -> Vector:
    """Key and R are each [scalar]B + [torsion]T.

    With S = r + k a, the equation's two sides differ by a multiple of T. Messages are tried until
    that multiple `fits`, as it is with k reduced and as it is with k not reduced.
    """
    public, commitment = key_bytes or _point(*key), r_bytes or _point(*r)
    for attempt in count():
        message = b"message %d" % attempt
        wide = wide_hash(commitment, public, message)
        if fits((r[1] + wide % L * key[1]) % 8, (r[1] + wide * key[1]) % 8):
            break
    signature = commitment + little((r[0] + wide * key[0]) % L)
    working = {
        "T": encode(TORSION),
        "A": f"[{key[0]}]B + [{key[1]}]T",
        "R": f"[{r[0]}]B + [{r[1]}]T",
        "k": str(wide % L),
    }
    return _verify(name, valid, public, message, signature, **working)


def _ordinary() -> Iterator[Vector]:
    for size in (0, 1, 200):
        key, message = key_of(noise(f"seed {size}")), noise("message", size)
        signature = sign(key, message)
        request = {"op": "ed25519_sign", "seed": key.seed, "message": message}
        expected = {"public_key": key.public, "key_id": key.id, "signature": signature}
        working = {"scalar": str(key.scalar), "prefix": key.prefix}
        yield Vector(f"sign-{size}-bytes", ("ENC-4", "ENC-6"), False, request, expected, working)
        yield _verify(f"verify-{size}-bytes", True, key.public, message, signature, seed=key.seed)
    message = b"message"
    good = sign(KEY, message)
    yield _verify("another-nonce", True, KEY.public, message, sign(KEY, message, NONCE))
    r, s = good[:32], int.from_bytes(good[32:], "little")
    for name, signature in {
        "r-changed": flipped(good, 0),
        "r-negated": little(int.from_bytes(r, "little") ^ SIGN_BIT) + good[32:],
        "r-off-the-curve": OFF_THE_CURVE + good[32:],
        "s-changed": flipped(good, 32),
        "s-negated": r + little(L - s),
        "s-plus-l": r + little(s + L),
        "s-plus-2l": r + little(s + 2 * L),
        "s-plus-8l": r + little(s + 8 * L),
        "s-with-the-top-bit": r + little(s | SIGN_BIT),
        "signature-of-63-bytes": good[:63],
        "signature-of-65-bytes": good + b"\x00",
        "signature-empty": b"",
    }.items():
        yield _verify(name, False, KEY.public, message, signature)
    for name, public in {
        "key-of-another": key_of(noise("another")).public,
        "key-negated": little(int.from_bytes(KEY.public, "little") ^ SIGN_BIT),
        "key-off-the-curve": OFF_THE_CURVE,
        "key-of-31-bytes": KEY.public[:31],
        "key-of-33-bytes": KEY.public + b"\x00",
    }.items():
        yield _verify(name, False, public, message, good)
    yield _verify("message-changed", False, KEY.public, flipped(message), good)
    yield _verify("message-extended", False, KEY.public, message + b"\x00", good)
    # Together they are the good signature and its message, cut one byte late.
    yield _verify(
        "signature-takes-a-byte-of-the-message", False, KEY.public, b"essage", good + b"m"
    )


def _edges() -> Iterator[Vector]:
    a = KEY.scalar % L
    for i, order in enumerate(ORDERS):
        yield _crafted(f"key-of-order-{order}-is-{i}t", False, (0, i), (NONCE, 0))
        # Only a key of mixed order can cancel such an R.
        yield _crafted(f"r-of-order-{order}-is-{i}t", False, (a, 1 if i else 0), (0, i))
    for name, (alias, i) in ALIASES.items():
        yield _crafted(f"key-not-canonical-{name}", False, (0, i), (NONCE, 0), key_bytes=alias)
        yield _crafted(f"r-not-canonical-{name}", False, (a, 1 if i else 0), (0, i), r_bytes=alias)
    yield _crafted("key-and-r-are-the-identity", False, (0, 0), (0, 0))
    for i in (1, 2, 4):
        yield _crafted(f"key-of-order-{ORDERS[i]}l", True, (a, i), (NONCE, 0))
        for name, key, r in (("key", (a, i), (NONCE, 0)), ("r", (a, 0), (NONCE, i))):
            name = f"{name}-of-order-{ORDERS[i]}l-holds-only-with-the-cofactor"
            yield _crafted(name, False, key, r, fits=lambda *rests: all(rests))
    yield _crafted("key-and-r-of-order-8l", True, (a, 1), (NONCE, 3))
    mixed, plain = (a, 1), (NONCE, 0)
    yield _crafted("holds-only-if-k-is-reduced", True, mixed, plain, fits=lambda x, y: x == 0 != y)
    yield _crafted(
        "holds-only-if-k-is-not-reduced", False, mixed, plain, fits=lambda x, y: x != 0 == y
    )


def _enrolment() -> Iterator[Vector]:
    good = {"ordinary": KEY.public, "base-point": encode(BASE), "minus-b": _point(L - 1, 0)}
    low_y = next(y for y in range(2, 19) if (p := with_y(y)) and combine((8, p)) != IDENTITY)
    bad = {
        **{f"order-{order}-is-{i}t": _point(0, i) for i, order in enumerate(ORDERS)},
        **{f"order-{n}l-has-{i}t": _point(KEY.scalar, i) for i, n in enumerate(ORDERS) if i},
        **{f"not-canonical-{name}": alias for name, (alias, _) in ALIASES.items()},
        f"not-canonical-y-is-p-plus-{low_y}": little(P + low_y),
        "off-the-curve": OFF_THE_CURVE,
        "31-bytes": KEY.public[:31],
        "33-bytes": KEY.public + b"\x00",
    }
    for name, key in (good | bad).items():
        request, expected = {"op": "ed25519_key", "public_key": key}, {"valid": name in good}
        yield Vector(f"enrol-{name}", ("ENC-13", "REG-3"), name in bad, request, expected)


def vectors() -> Iterator[Vector]:
    yield from _ordinary()
    yield from _edges()
    yield from _enrolment()
