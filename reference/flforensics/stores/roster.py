"""A roster: a CSV file of key requests, with real names and what each request must be for."""

import codecs
import csv
import difflib
import io
import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records.registry import Possession
from flforensics.stores.requests import read_request
from flforensics.stores.toml import refuse_unknown

COLUMNS = ("request", "name", "party", "role")
_SYNONYMS = {"request file": "request", "file": "request", "real name": "name"}
_DELIMITERS = ",;\t|"
_FAULTS_SHOWN = 10

Row = tuple[int, list[str]]  # with its line number


@dataclass(frozen=True)
class Applicant:
    request: Possession
    name: str | None
    source: str  # for messages


def refuse_all(faults: list[str]) -> None:
    if faults:
        more = [f"and {len(faults) - _FAULTS_SHOWN} more"] * (len(faults) > _FAULTS_SHOWN)
        raise InputError(f"nothing was sent: {' | '.join(faults[:_FAULTS_SHOWN] + more)}")


def read_roster(path: Path, authority: bytes) -> list[Applicant]:
    """Request files are found from the roster's own folder."""
    try:
        columns, rows, _ = _table(path, path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not CSV in UTF-8; save it as that ({error})") from error
    applicants, faults = [], []
    for line, cells in rows:
        where = f"{path} line {line}"
        try:
            applicants.append(_applicant(path.parent, columns, cells, authority, where))
        except (InputError, OSError) as error:
            faults.append(f"{where}: {error}")
    refuse_all(faults)
    if not applicants:
        raise InputError(f"{path} lists no request")
    return applicants


def redact_roster(path: Path, content: bytes, authority: bytes, party: str) -> bytes:
    """Return the roster `content` with an empty name cell in each row of `party`.

    Other rows keep their bytes, and content that is not a roster is returned unchanged.
    """
    try:
        text = content.decode("utf-8-sig")
        columns, rows, delimiter = _table(path, io.StringIO(text, newline=None).read())
    except (UnicodeDecodeError, csv.Error, InputError):
        return content
    party_line_numbers = {
        line_number
        for line_number, cells in rows
        if _find_party(path.parent, dict(zip(columns, cells, strict=False)), authority) == party
    }
    if "name" not in columns or not party_line_numbers:
        return content
    lines, name_index = io.StringIO(text, newline="").readlines(), columns.index("name")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    output, first_index = io.StringIO(newline=""), 0
    for cells in reader:
        row_text = "".join(lines[first_index : reader.line_num])
        first_index = reader.line_num
        if reader.line_num in party_line_numbers and any(cells[name_index : name_index + 1]):
            cells[name_index] = ""
            line_ending = row_text.removeprefix(row_text.rstrip("\r\n"))
            csv.writer(output, delimiter=delimiter, lineterminator=line_ending).writerow(cells)
        else:
            output.write(row_text)
    return output.getvalue().encode("utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8")


def _find_party(roster_directory: Path, row: dict[str, str], authority: bytes) -> str | None:
    if row.get("party"):
        return row["party"].lower()
    try:
        return read_request(roster_directory / row.get("request", ""), authority).party
    except (InputError, OSError):
        return None


def _rows(text: str, delimiter: str, strict: bool) -> list[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _column(heading: str) -> str:
    words = " ".join(re.findall(r"[^\W_]+", heading.lower()))
    return _SYNONYMS.get(words, words)


def _table(path: Path, text: str) -> tuple[list[str], list[Row], str]:
    """Return columns, rows and delimiter. Lines above the heading or first request are skipped."""
    if "\0" in text:
        raise csv.Error("it holds a NUL")
    starts = []
    for delimiter in _DELIMITERS:
        for line, cells in _rows(text, delimiter, strict=False):
            has_heading = "request" in map(_column, cells)
            if has_heading or any(cell.lower().endswith(".request") for cell in cells):
                starts.append((line, not has_heading, -len(cells), delimiter))
                break
    if not starts:
        raise InputError(f"{path} needs a heading with a request column, as in {','.join(COLUMNS)}")
    first, lacks_heading, _, delimiter = min(starts, key=lambda start: start[:3])
    rows = [row for row in _rows(text, delimiter, strict=True) if row[0] >= first]
    if lacks_heading:
        return list(COLUMNS), rows, delimiter
    columns = [_column(heading) for heading in rows[0][1]]
    named = [column for column in columns if column]
    # Another column is somebody's notes, unless it may be the names or a misspelling.
    doubtful = [c for c in named if "name" not in named or difflib.get_close_matches(c, COLUMNS)]
    refuse_unknown(f"{path} line {first}", doubtful, COLUMNS)
    if len(set(named)) < len(named):
        raise InputError(f"{path} line {first}: a column is given twice")
    return columns, rows[1:], delimiter


def _applicant(
    folder: Path, columns: list[str], cells: list[str], authority: bytes, where: str
) -> Applicant:
    row = {}
    for column, cell in zip_longest(columns, cells):
        if cell and not column:
            raise InputError(f"{cell!r} is in no column; quote a name that has a comma")
        row[column] = cell or ""
    if not row["request"]:
        raise InputError("it names no request file")
    request = read_request(folder / row["request"], authority)
    for column, signed in (("party", request.party), ("role", request.role.value)):
        if row.get(column) and row[column].lower() != signed:
            raise InputError(f"the request's {column} is {signed}, not {row[column]!r}")
    return Applicant(request, row.get("name"), where)
