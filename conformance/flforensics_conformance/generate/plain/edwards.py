"""Ed25519 (RFC 8032, section 5.1) in integers, for signatures that no library would make."""

import hashlib
from functools import cache
from itertools import count
from typing import NamedTuple

P = 2**255 - 19
L = 2**252 + 27742317777372353535851937790883648493
D = -121665 * pow(121666, -1, P) % P

Point = tuple[int, int]
IDENTITY = (0, 1)


def _add(p: tuple[int, ...], q: tuple[int, ...]) -> tuple[int, ...]:
    """In extended coordinates (section 5.1.4)."""
    a, b = (p[1] - p[0]) * (q[1] - q[0]), (p[1] + p[0]) * (q[1] + q[0])
    c, d = 2 * D * p[3] * q[3] % P, 2 * p[2] * q[2]
    e, f, g, h = (b - a) % P, (d - c) % P, (d + c) % P, (b + a) % P
    return e * f % P, g * h % P, f * g % P, e * h % P


def combine(*terms: tuple[int, Point]) -> Point:
    """The sum of multiples of points."""
    total: tuple[int, ...] = (0, 1, 1, 0)
    for scalar, (x, y) in terms:
        power: tuple[int, ...] = (x, y, 1, x * y % P)
        for bit in reversed(f"{scalar:b}"):
            total = _add(total, power) if bit == "1" else total
            power = _add(power, power)
    inverse = pow(total[2], -1, P)
    return total[0] * inverse % P, total[1] * inverse % P


def with_y(y: int) -> Point | None:
    """The point with this y and an even x, if there is one."""
    square = (y * y - 1) * pow(D * y * y + 1, -1, P) % P
    root = pow(square, (P + 3) // 8, P)
    for x in (root, root * pow(2, (P - 1) // 4, P) % P):
        if x * x % P == square:
            return (P - x if x % 2 else x), y
    return None


def little(number: int) -> bytes:
    return number.to_bytes(32, "little")


def encode(point: Point) -> bytes:
    return little(point[1] | (point[0] & 1) << 255)


BASE = next(filter(None, [with_y(4 * pow(5, -1, P) % P)]))
# Its multiples are the eight points of small order.
TORSION = next(
    small
    for small in (combine((L, point)) for point in map(with_y, count(2)) if point)
    if combine((4, small)) != IDENTITY
)


def wide_hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.sha512(b"".join(parts)).digest(), "little")


class Key(NamedTuple):
    seed: bytes
    scalar: int
    prefix: bytes
    point: Point

    @property
    def public(self) -> bytes:
        return encode(self.point)

    @property
    def id(self) -> bytes:
        return hashlib.sha256(self.public).digest()[:16]


@cache
def key_of(seed: bytes) -> Key:
    digest = hashlib.sha512(seed).digest()
    scalar = int.from_bytes(digest[:32], "little") & (1 << 254) - 8 | 1 << 254
    return Key(seed, scalar, digest[32:], combine((scalar, BASE)))


@cache
def sign(key: Key, message: bytes, r: int | None = None) -> bytes:
    r = wide_hash(key.prefix, message) % L if r is None else r
    commitment = encode(combine((r, BASE)))
    return commitment + little((r + wide_hash(commitment, key.public, message) * key.scalar) % L)
