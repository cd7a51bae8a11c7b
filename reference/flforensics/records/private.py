"""Private fields: signed bytes hold a salted digest, and the value travels apart (ENC-12)."""

from collections.abc import Callable
from typing import Annotated

from flforensics.wire.hashing import labelled
from flforensics.wire.schema import INT_MAX, Id, Int, Limit, Struct, Text

MILLION = 1_000_000


class Disclosure(Struct):
    """Opens one salted digest."""

    field: Text
    salt: Id
    numbers: Annotated[tuple[Int, ...], Limit(0, 16)] = ()
    text: Text = ""

    @property
    def digest(self) -> bytes:
        return labelled("private", self.field, self.salt, self.numbers, self.text)

    @property
    def number(self) -> float:
        """The one value that server and replay both compute with; exact if it is whole."""
        whole, rest = divmod(self.numbers[0], MILLION)
        return self.numbers[0] / MILLION if rest else whole


def fixed_point(number: float) -> int:
    """Millionths, saturating. `number` must not be NaN."""
    return round(max(-INT_MAX, min(INT_MAX, number * MILLION)))


def coarsened(loss: float, step_ppm: int) -> float:
    """To the nearest multiple of the step, in millionths; a tie goes up."""
    return (fixed_point(loss) + step_ppm // 2) // step_ppm * step_ppm / MILLION


def hide_numbers(field: str, random: Callable[[int], bytes], *numbers: float) -> Disclosure:
    return Disclosure(field, random(16), numbers=tuple(map(fixed_point, numbers)))


def hide_text(field: str, random: Callable[[int], bytes], text: str) -> Disclosure:
    return Disclosure(field, random(16), text=clip(text))


def clip(text: str) -> str:
    """As much of any string as fits a text field."""
    return text[:1024].encode(errors="replace")[:1024].decode(errors="ignore")
