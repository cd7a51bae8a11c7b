"""An experiment's settings: a preset or a TOML file, and what the command line changes."""

import dataclasses
import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tomli_w

from flforensics.errors import InputError
from flforensics.records.base import MAX_CLIENTS, MAX_ROUNDS
from flforensics.stores.toml import build, read_toml, refuse_unknown

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
Attack = Literal["flip", "backdoor", "little"]
Shape = Literal["square", "checker", "cross"]
Place = Literal["bottom-right", "bottom-left", "top-right", "top-left", "centre"]
_LARGE = 1e9


def _within(settings: object, **ranges: tuple[float, float]) -> None:
    for name, (low, high) in ranges.items():
        if not low <= getattr(settings, name) <= high:
            raise InputError(f"{name} must be from {low:g} to {high:g}")


@dataclass(frozen=True)
class Training:
    epochs: int = 2
    batch: int = 64
    rate: float = 0.03
    decay: bool = False
    augment: bool = False
    bfloat16: bool = False

    def __post_init__(self) -> None:
        _within(self, epochs=(1, 1000), batch=(2, _LARGE), rate=(1e-9, 100))


@dataclass(frozen=True)
class Flip:
    share: float = 1.0
    gamma: float = 1.0

    def __post_init__(self) -> None:
        _within(self, share=(0, 1), gamma=(-1000, 1000))


@dataclass(frozen=True)
class Backdoor:
    share: float = 0.3
    gamma: float = 3.0
    target: int = 0
    shape: Shape = "square"
    size: int = 3
    place: Place = "bottom-right"

    def __post_init__(self) -> None:
        _within(self, share=(0, 1), gamma=(-1000, 1000), target=(0, _LARGE), size=(1, 1000))


@dataclass(frozen=True)
class Little:
    deviations: float = 1.5

    def __post_init__(self) -> None:
        _within(self, deviations=(-1000, 1000))


@dataclass(frozen=True)
class Evasion:
    lying: bool = False
    stealth: bool = False
    activity: float = 1.0

    def __post_init__(self) -> None:
        _within(self, activity=(0, 1))


@dataclass(frozen=True)
class Privacy:
    clip: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        _within(self, clip=(0, _LARGE), noise=(0, _LARGE))
        if self.noise and not self.clip:
            raise InputError("noise is a multiple of clip, so it needs one")


@dataclass(frozen=True)
class Settings:
    data: str
    network: str
    seed: int = 0
    clients: int = 20
    rounds: int = 20
    split: Literal["dirichlet", "iid"] = "dirichlet"
    alpha: float = 0.5
    root_samples: int = 500
    aggregation: Literal["screened", "fedavg", "krum", "trimmed-mean", "fltrust", "fltg"] = (
        "screened"
    )
    detector: Literal["probe", "mad"] = "probe"
    assumed_share: float = 0.15  # of attackers; only Krum and Trimmed Mean are told it
    attackers: dict[str, Attack] = field(default_factory=dict)
    training: Training = Training()
    flip: Flip = Flip()
    backdoor: Backdoor = Backdoor()
    little: Little = Little()
    evasion: Evasion = Evasion()
    privacy: Privacy = Privacy()

    def __post_init__(self) -> None:
        _within(self, seed=(0, 2**32 - 1), clients=(2, MAX_CLIENTS), rounds=(1, MAX_ROUNDS - 1))
        _within(self, alpha=(1e-3, 1e6), root_samples=(2, 100_000), assumed_share=(0, 0.49))
        for client in self.attackers:
            if not re.fullmatch("0|[1-9][0-9]{0,8}", client) or int(client) >= self.clients:
                raise InputError(f"the attacker {client!r} is not from 0 to {self.clients - 1}")
        if len(self.colluders) == 1:
            raise InputError("the attack `little` takes two clients or more")

    @property
    def colluders(self) -> list[int]:
        return sorted(int(client) for client, kind in self.attackers.items() if kind == "little")

    @property
    def assumed_attackers(self) -> int:
        return int(self.assumed_share * self.clients + 1e-9)

    def rate(self, number: int) -> float:
        """With `decay`, half a cosine from the first round's rate towards 0."""
        turn = math.pi * (number - 1) / self.rounds if self.training.decay else 0
        return self.training.rate * (1 + math.cos(turn)) / 2

    def dumps(self) -> str:
        return tomli_w.dumps(dataclasses.asdict(self))


def _merged(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge, save the attackers: a list of those is always whole."""
    both = (k for k, v in changes.items() if isinstance(v, dict) and isinstance(table.get(k), dict))
    return {**table, **changes, **{k: table[k] | changes[k] for k in both if k != "attackers"}}


def _anchored(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Files are named relative to the file that names them. Our own names take any letter case."""
    places = {k: v for k in ("data", "network") if isinstance(v := table.get(k), str)}
    return {**table} | {
        key: str((folder / place).resolve()) if "." in place else place.strip().lower()
        for key, place in places.items()
    }


def _preset(name: str) -> Path | None:
    plain = re.sub("[-_ ]", "", name.lower())
    return next((path for known, path in PRESETS.items() if known.replace("-", "") == plain), None)


def _table(source: str) -> dict[str, Any]:
    path = _preset(source) or Path(source)
    if not path.is_file():
        raise InputError(f"{source!r} is neither a file nor one of {', '.join(PRESETS)}")
    table = _anchored(read_toml(path), path.parent)
    if (base := table.pop("preset", None)) is None:
        return table
    if _preset(str(base)) is None:
        refuse_unknown(f"{source}: preset", [str(base)], PRESETS)
    return _merged(_table(base), table)


def _change(text: str) -> dict[str, Any]:
    """`KEY=VALUE`, as in TOML. A word needs no quotes."""
    key, _, value = text.partition("=")
    is_word = re.fullmatch(r"(?!(true|false)$)(?![-+]?[\d.]+(e-?\d+)?$)[^\"'{\[]+", value.strip())
    try:
        quoted = f"'{value.strip()}'" if is_word else value
        return _anchored(tomllib.loads(f"{key} = {quoted}"), Path())
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"--set {text}: it takes KEY=VALUE, as in training.rate=0.01") from error


def _recast(attacks: Sequence[str], text: str) -> dict[str, str]:
    """The last client named takes the last attack, and the others take the rest in turn."""
    clients = [] if text.strip().lower() == "none" else re.findall(r"[^\s,;]+", text)
    clients = [client.lower().removeprefix("client-") for client in clients]
    if len(set(clients)) < len(clients):
        raise InputError(f"--attackers {text}: a client is named twice")
    *firsts, last = attacks or ("flip", "backdoor")
    kinds = [(firsts or [last])[at % max(1, len(firsts))] for at in range(len(clients) - 1)]
    return dict(zip(clients, [*kinds, last], strict=False))


def read_settings(
    source: str, seed: int | None = None, attackers: str | None = None, changes: Sequence[str] = ()
) -> Settings:
    table = _table(source)
    for change in changes:
        table = _merged(table, _change(change))
    if seed is not None:
        table["seed"] = seed
    if attackers is not None and isinstance(given := table.get("attackers", {}), dict):
        table["attackers"] = _recast(list(given.values()), attackers)
    return build(Settings, source, table)
