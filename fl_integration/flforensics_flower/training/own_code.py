"""A function from a file of the user's."""

import runpy
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from flforensics.errors import InputError


@cache
def _run(path: Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # for the modules beside it
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path} cannot be run: {type(error).__name__}: {error}") from error


def own_function(place: str, known: Iterable[str]) -> Callable[..., Any]:
    file, _, name = place.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"{place!r} is not one of {', '.join(known)}, nor FILE.py:FUNCTION")
    function: object = _run(Path(file).resolve()).get(name)
    if not callable(function):
        raise InputError(f"{file} defines no function {name!r}")
    return function
