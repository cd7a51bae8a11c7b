"""TOML files as dataclasses: an unknown key or a value of the wrong type is an error."""

import dataclasses
import difflib
import io
import json
import tomllib
import typing
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from flforensics.errors import InputError

T = TypeVar("T")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(path, path.read_bytes())


def parse_toml(path: Path, content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error


def refuse_unknown(where: object, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"known are {', '.join(known)}"
            raise InputError(f"{where}: {name!r} is unknown; {hint}")


def check_format_version(where: object, name: str, value: object, expected_version: int) -> None:
    """Check the key `name` before any other, since another version may have other keys.

    Raises:
        InputError: `value` is not an integer, or is not `expected_version`.
    """
    if type(value) is not int:
        raise InputError(f"{where}: {name} {_describe_type_error(int, value)}")
    if value != expected_version:
        raise InputError(
            f"{where}: {name} is {value}, but this version reads format {expected_version} only"
        )


def _describe_type_error(expected_type: type, value: object) -> str:
    type_name = "table" if expected_type is dict else expected_type.__name__
    message = f"must be of type {type_name}, not {value!r}"
    if isinstance(value, str) and expected_type is list:
        return (
            f"{message}; write a list in brackets, as in {json.dumps([value], ensure_ascii=False)}"
        )
    if isinstance(value, str) and expected_type in (int, float, bool):
        literal = "true or false" if expected_type is bool else "the number alone"
        return f"{message}, which is a string; write {literal}, without quotes"
    return message


def build(cls: type[T], where: str, table: Mapping[str, Any]) -> T:
    hints = typing.get_type_hints(cls)
    refuse_unknown(where, table, [field.name for field in dataclasses.fields(cls)])  # type: ignore[arg-type]
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        optional = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        if not optional and field.name not in table:
            raise InputError(f"{where}: {field.name} is missing")
    values = {name: _value(hints[name], where, name, value) for name, value in table.items()}
    try:
        return cls(**values)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _value(hint: Any, where: str, name: str, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Literal:
        value = value.strip().lower() if isinstance(value, str) else value
        if value not in arguments:
            raise InputError(f"{where}: {name} is one of {', '.join(arguments)}")
        return value
    kind = dict if dataclasses.is_dataclass(hint) else origin
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InputError(f"{where}: {name} {_describe_type_error(kind, value)}")
    if origin is list:
        return [_value(arguments[0], where, f"each of {name}", element) for element in value]
    if origin is dict:
        return {key: _value(arguments[1], where, f"{name}.{key}", v) for key, v in value.items()}
    return build(hint, f"{where} [{name}]", value) if kind is dict else value
