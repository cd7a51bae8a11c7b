"""Store a level's vectors as JSON, with each attachment in a file of its own."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from flforensics_conformance.suite import FILES, FORMAT, is_stand_in
from flforensics_conformance.vector import Attachment, Repeated, Vector

MAX_NUMBER = 2**53  # past this, JavaScript rounds
WIDTH = 100


def _plain(value: Any, files: dict[str, bytes]) -> Any:
    match value:
        case bytes():
            return value.hex()
        case Attachment(label, data):
            path, digest = PurePosixPath(label), hashlib.sha256(data).hexdigest()
            name = f"{FILES}/{path.stem}-{digest[:12]}{path.suffix}"
            files[name] = data
            return {"file": name}
        case Repeated(unit, length) if unit:
            return {"repeat": unit.hex(), "length": length}
        case Mapping():
            plain = {str(key): _plain(each, files) for key, each in value.items()}
            if not is_stand_in(plain):
                return plain
        case list() | tuple():
            return [_plain(each, files) for each in value]
        case str() | None:
            return value
        case int() if abs(value) <= MAX_NUMBER:
            return value
    raise ValueError(f"a vector cannot hold {value!r:.80}")


def _layout(value: Any, indent: str = "") -> str:
    """Whatever fits on a line stays on one."""
    flat, inner = json.dumps(value), indent + "  "
    if len(indent + flat) <= WIDTH or not isinstance(value, dict | list):
        return flat
    if isinstance(value, list):
        if len(flat) <= 10 * WIDTH and all(len(json.dumps(each)) <= 24 for each in value):
            return flat
        lines = [inner + _layout(each, inner) for each in value]
    else:
        lines = [f"{inner}{json.dumps(key)}: {_layout(each, inner)}" for key, each in value.items()]
    return f"{flat[0]}\n" + ",\n".join(lines) + f"\n{indent}{flat[-1]}"


def write_level(out: Path, level: str, vectors: Sequence[Vector]) -> None:
    names = Counter(vector.name.casefold() for vector in vectors)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"{level} repeats the names {repeated}")
    if empty := [vector.name for vector in vectors if not (vector.expected and vector.rules)]:
        raise ValueError(f"in {level}, {empty} expect nothing or name no rule")
    files: dict[str, bytes] = {}
    plain = [_plain(vars(vector), files) for vector in vectors]
    text = _layout({"format": FORMAT, "level": level, "vectors": plain}) + "\n"
    (out / FILES).mkdir(parents=True, exist_ok=True)
    # The JSON comes first and whole, so that another generator never takes its files for unused.
    draft = out / f"{level}.draft"
    draft.write_bytes(text.encode())
    draft.replace(out / f"{level}.json")
    for name, data in files.items():
        (out / name).write_bytes(data)


def remove_unused(out: Path) -> None:
    """Only files with names of our making: `out` may be a folder that holds others."""
    stored = [p for p in (out / FILES).iterdir() if re.search(r"-[0-9a-f]{12}$", p.stem)]
    texts = [path.read_text(encoding="utf-8") for path in out.glob("*.json")]
    for path in stored:
        if not any(json.dumps(f"{FILES}/{path.name}") in text for text in texts):
            path.unlink(missing_ok=True)
