"""Finds a run's parameters in a call of `start`, whose signature a strategy may override."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flforensics.errors import InputError

_BASE_PARAMETERS = list(inspect.signature(Strategy.start).parameters.values())[1:]


class StartArguments(NamedTuple):
    """`timeout_s` is `None` if neither the call nor the signature gives one."""

    grid: Grid
    initial_arrays: ArrayRecord
    round_count: int
    timeout_s: float | None


def parse_start_arguments(
    start: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> StartArguments:
    """Return the parameters of the run that `start(*args, **kwargs)` would perform.

    Raises:
        TypeError: `start` does not accept these arguments.
        InputError: They include no grid, no initial model or no `num_rounds`.
    """
    signature = inspect.signature(start)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    values: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            # Assume that `start` forwards these to `Strategy.start`.
            names = (p.name for p in _BASE_PARAMETERS if p.name not in signature.parameters)
            values.update(zip(names, value, strict=False))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            values.update(value)
            values.setdefault("num_rounds", _BASE_PARAMETERS[2].default)
        else:
            values[name] = value

    def get_argument(name: str, expected_type: type) -> Any:
        if values.get(name) is not None:
            return values[name]
        candidates = [
            value
            for key, value in values.items()
            if isinstance(value, expected_type) and key != "timeout" and type(value) is not bool
        ]
        if len(candidates) != 1:
            raise InputError(
                f"the strategy's start() must take an argument {name!r} of type "
                f"{expected_type.__name__}, which the plan needs; it got {sorted(values)}"
            )
        return candidates[0]

    return StartArguments(
        get_argument("grid", Grid),
        get_argument("initial_arrays", ArrayRecord),
        int(get_argument("num_rounds", Integral)),
        values.get("timeout"),
    )
