"""Files at and over the limits of FILE-7."""

from collections.abc import Iterator

from flforensics.audit.findings import Rule
from flforensics.records.base import Level
from flforensics.records.retention import Dtype, Owner, Retained, TensorInfo
from flforensics_conformance.generate.world.cases import case, files, unreadable
from flforensics_conformance.generate.world.federation import WITNESS
from flforensics_conformance.vector import Vector

MAX_UNDECODABLE_COUNT, MAX_SHAPE_PRODUCT = 256, 2**48


def vectors() -> Iterator[Vector]:
    # With one byte to a frame, 4,468 is the most that stays within 4,096 + bytes / 12.
    for name, count in (("at", 4468), ("over", 4469)):
        bundle = files().file("client-0")
        bundle.set("client-0", finish=lambda frames, count=count: [*frames[:2], b"\x40" * count])
        if name == "over":
            yield unreadable("frames-over-the-limit", bundle, "FILE-7")
        else:
            findings = (Rule.FILE_DAMAGED, "client-0"), (Rule.RECORD_INVALID, "client-0")
            yield case("frames-at-the-limit", bundle, *findings, rules="FILE-7")

    # Past the limit, the witness's end record in round 3 is not read.
    invalid, undecodable = (Rule.RECORD_INVALID, WITNESS, 2), [b"\xa0"] * MAX_UNDECODABLE_COUNT
    bundle = files().add(WITNESS, 2, *undecodable)
    yield case("undecodable-items-at-the-limit", bundle, invalid, rules="FILE-7")
    bundle = files().add(WITNESS, 2, *undecodable, b"\xa0")
    deleted = (Rule.RECORD_DELETED, WITNESS, 3)
    yield case("undecodable-items-over-the-limit", bundle, invalid, deleted, rules="FILE-7")

    for name, size in (("at", MAX_SHAPE_PRODUCT), ("over", MAX_SHAPE_PRODUCT + 1)):
        model = Retained(Owner.OUTPUT, None, (TensorInfo("w", Dtype.BOOL, (0, size)),))
        bundle = files().file("client-0").add("client-0", 2, model)
        bundle.trailer("client-0", level=Level.INVESTIGATOR)
        invalid_items = [(Rule.RECORD_INVALID, "client-0")] * (name == "over")
        yield case(f"empty-tensor-shape-{name}-the-limit", bundle, *invalid_items, rules="FILE-7")
