"""`flf.fedavg`, bit for bit (AGG-1), one value at a time."""

import math
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction

from flforensics_conformance.generate.plain.hashes import noise, sha256
from flforensics_conformance.generate.plain.tensors import (
    FORMATS,
    Tensor,
    described,
    model_preimage,
    number,
    pack,
    tensor,
    unpack,
)
from flforensics_conformance.vector import Vector

ONE = 10**6  # a count of one sample
HUGE = sys.float_info.max
LARGEST = {"float16": 65504.0, "float32": (2 - 2**-23) * 2.0**127, "float64": HUGE}
Model = Sequence[Tensor]


def _weights(numbers: Sequence[int]) -> list[float]:
    counts = [n if n % ONE == 0 else number(float(Fraction(n, ONE))) for n in numbers]
    return [float(Fraction(count, sum(counts))) for count in counts]


def _mean(base: float, values: Sequence[float], weights: Sequence[float]) -> float:
    deltas = direct = 0.0
    for weight, value in zip(weights, values, strict=True):
        deltas += weight * (value - base)
        direct += weight * value
    return direct if math.isinf(base + deltas) else base + deltas


def _narrow(mean: float, dtype: str) -> float:
    if dtype in LARGEST:
        return max(-LARGEST[dtype], min(LARGEST[dtype], mean))
    bits = 1 if dtype == "bool" else int(dtype.rpartition("t")[2]) - dtype.startswith("int")
    low = -(2**bits) if dtype.startswith("int") else 0
    # The largest value that both the dtype and binary64 hold.
    return max(low, min(int(math.nextafter(2**bits, 0)), round(mean)))


def _vector(name: str, base: Model, *updates: tuple[int, Model]) -> Vector:
    weights, result = _weights([samples for samples, _ in updates]), []
    for each in base:
        same = (next(t for t in model if t.name == each.name) for _, model in updates)
        columns = zip(*(unpack(t.dtype, t.content) for t in (each, *same)), strict=True)
        dtype = "float32" if each.dtype == "bfloat16" else each.dtype
        means = [_narrow(_mean(first, rest, weights), dtype) for first, *rest in columns]
        result.append(Tensor(each.name, dtype, each.shape, pack(dtype, means)))
    given = [{"samples": str(samples), "tensors": described(model)} for samples, model in updates]
    request = {"op": "fedavg", "base": described(base), "updates": given}
    working = {
        "weights": list(map(repr, weights)),
        "values": [list(map(repr, unpack(each.dtype, each.content))) for each in result],
        "model_digest": sha256(model_preimage(result)),
    }
    expected = {"tensors": described(result)}
    return Vector(f"fedavg-{name}", ("AGG-1",), False, request, expected, working)


def _flat(
    name: str, dtype: str, base: Sequence[float], *updates: tuple[int, Sequence[float]]
) -> Vector:
    given = ((samples, [tensor(dtype, *values)]) for samples, values in updates)
    return _vector(name, [tensor(dtype, *base)], *given)


def _arbitrary(dtype: str, label: str, count: int = 8) -> list[float]:
    raw = [int.from_bytes(noise(f"{label} {at}", 7)) / 2**56 for at in range(count)]
    if dtype == "bool":
        return [each > 0.5 for each in raw]
    if "int" in dtype:
        return [int(200 * each) - (100 if dtype.startswith("int") else 0) for each in raw]
    return [4 * each - 2 for each in raw]


def _rounding() -> Iterator[Vector]:
    below, above = (ONE, [0, 1, 2, -1, -2, -3]), (ONE, [1, 2, 3, 0, -1, -2])
    yield _flat("integer-ties-go-to-even", "int32", [0] * 6, below, above)
    yield _flat("bool-tie-is-false", "bool", [0, 1], (ONE, [0, 0]), (ONE, [1, 1]))
    yield _flat("unsigned-deltas-can-be-negative", "uint8", [200], (ONE, [10]), (ONE, [20]))
    for dtype, step in (("float16", 2**-10), ("float32", 2**-23)):
        low, high = [1, 1 + step], [1 + step, 1 + 2 * step]
        yield _flat(f"{dtype}-ties-go-to-even", dtype, [1, 1], (ONE, low), (ONE, high))
    # Rounded to float32 first, this mean would be a tie.
    yield _flat("float16-is-rounded-once", "float16", [1], (ONE, [1]), (ONE + 1, [1 + 2**-10]))
    tiny = 2**-24
    yield _flat("float16-subnormals", "float16", [0, 0], (ONE, [tiny, -tiny]), (ONE, [2 * tiny, 0]))
    yield _flat("minus-zero-becomes-zero", "float64", [-0.0], (ONE, [-0.0]))
    yield _flat("deltas-are-taken-from-the-base", "float64", [1e17], (ONE, [1]))
    yield _flat("int64-goes-through-binary64", "int64", [0], (ONE, [2**53 + 1]))


def _ranges() -> Iterator[Vector]:
    yield _flat("int64-is-held", "int64", [0, 0], (ONE, [2**63 - 1, -(2**63)]))
    yield _flat("uint64-is-held", "uint64", [0], (ONE, [2**64 - 1]))
    wide = (ONE, [tensor("float64", 1e300, -1e300)])
    for dtype in ("float16", "float32", "int8", "uint16", "bool"):
        yield _vector(f"wider-update-is-held-to-{dtype}", [tensor(dtype, 0, 0)], wide)
    far, near = [HUGE, 0.3], [HUGE / 2, 0.7]
    yield _flat("delta-overflows", "float64", [-HUGE, 1e17], (ONE, far), (2 * ONE, near))
    # These weights add up to a little more than 1.
    many = [(ONE, [HUGE])] * 11
    yield _flat("sum-of-values-overflows-too", "float64", [-HUGE], *many)


def vectors() -> Iterator[Vector]:
    counts = (600 * ONE, 250 * ONE, 73 * ONE)
    for dtype in (each for each in FORMATS if "complex" not in each):
        updates = [(count, _arbitrary(dtype, f"update {count}")) for count in counts]
        yield _flat(dtype, dtype, _arbitrary(dtype, "base"), *updates)
    base, rows = [0.0] * 8, [_arbitrary("float64", f"row {row}") for row in range(3)]
    for name, numbers in {
        "counts-with-fractions": (1, 1_500_000, 2_333_333),
        "weight-is-rounded-once": (9_007_199_254_741 * ONE, 9_123_456_789_017 * ONE, 7 * ONE),
        "count-goes-through-binary64": (2**53 + 1, 2**53 + 3, 2**52 + 1),
    }.items():
        yield _flat(name, "float64", base, *zip(numbers, rows, strict=True))
    big, small, back = (ONE, [3e16]), (ONE, [1.0]), (ONE, [-3e16])
    yield _flat("order-loses-the-small-value", "float64", [0], big, small, back)
    yield _flat("order-keeps-the-small-value", "float64", [0], big, back, small)
    yield from _rounding()
    yield from _ranges()
    halved = (ONE, [tensor("bfloat16", 1.5)])
    yield _vector("bfloat16-update-to-a-widened-base", [tensor("float32", 1.1)], halved)

    def model(x: int) -> list[Tensor]:
        matrix = Tensor("weight", "float32", [2, 2], pack("float32", [x, -x, x / 3, 1]))
        steps = Tensor("steps", "int64", [], pack("int64", [10 * x]))
        return [matrix, steps, Tensor("none", "float32", [0, 2], b"")]

    yield _vector("tensors-go-by-name", model(0), (ONE, model(1)), (3 * ONE, model(2)[::-1]))
