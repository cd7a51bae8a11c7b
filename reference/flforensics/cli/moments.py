"""Positions in the registry's log and their times, as people type and read them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product

from flforensics.errors import InputError
from flforensics.records.base import SECOND_US
from flforensics.records.directory import Directory

_DATES = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_TYPED = re.compile(
    r"(?P<date>.+?)(?:[ ,T]+(?:AT )?(?P<clock>\d\d?:[\d:.]+(?: ?[AP]M)?))?"
    r"(?: ?(?P<utc>Z|UTC|GMT)|(?(clock) ?(?P<offset>[+-]\d\d:?\d\d)|(?!)))?"
)


def read_time(text: str) -> datetime:
    """In this machine's time zone, unless the text names UTC or an offset."""
    if text.strip().lower() == "now":
        return datetime.now().astimezone()
    readings = set()
    if typed := _TYPED.fullmatch(" ".join(text.upper().split())):
        date = " ".join(re.split(r"[ ,./-]+", re.sub(r"(?<=\d)(ST|ND|RD|TH)\b", "", typed["date"])))
        clock = (typed["clock"] or "0:00").replace(" ", "")
        zone = "Z" if typed["utc"] else typed["offset"] or ""
        for date_form, clock_form in product(_DATES, _CLOCKS):
            form = f"{date_form} {clock_form}{'%z' if zone else ''}"
            with suppress(ValueError, OverflowError):
                readings.add(datetime.strptime(f"{date} {clock}{zone}", form).astimezone())
    if len(readings) > 1:
        days = " or ".join(f"{reading:%Y-%m-%d}" for reading in sorted(readings))
        raise InputError(f"{text!r} is ambiguous; write its date as {days}")
    if not readings:
        raise InputError(f"{text!r} is not a time like 2026-03-14 09:30 UTC")
    return readings.pop()


def read_position_or_time(text: str, directory: Directory) -> int | datetime:
    """Return the log position that `text` gives as digits, or else its time.

    Raises:
        InputError: The position is past the log's end, or the time is invalid or in the future.
    """
    if re.fullmatch(r"[0-9]{1,18}", text.strip()):
        if int(text) > directory.length:
            raise InputError(
                f"the log ends at position {directory.length}; write a date as 2026-03-14"
            )
        return int(text)
    moment = read_time(text)
    if moment > datetime.now(UTC):
        raise InputError(f"{moment.isoformat()} is in the future")
    return moment


def time_at(directory: Directory, position: int | None) -> str | None:
    if not position or position > directory.length:
        return None
    seconds = directory.events[position - 1].record.time_us // SECOND_US
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
