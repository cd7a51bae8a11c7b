"""Groups of options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of the command's `options` dataclass as options of its own."""
    own = dict(inspect.signature(command).parameters)
    group = own.pop("options").annotation
    shared = [
        inspect.Parameter(
            f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=f.type
        )
        for f in dataclasses.fields(group)
    ]

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        options = group(**{parameter.name: values.pop(parameter.name) for parameter in shared})
        command(**values, options=options)

    parameters = [*own.values(), *shared]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
