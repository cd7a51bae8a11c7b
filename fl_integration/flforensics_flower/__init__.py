"""Evidence for Flower apps: `forensic_mod` on the client, `ForensicStrategy` on the server.

With Flower's legacy API, `ForensicServer` takes the place of `ForensicStrategy`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from flforensics.errors import missing_extra

if TYPE_CHECKING:
    from flforensics_flower.exclusions import IncompatibleRepliesError
    from flforensics_flower.grid_guard import guard_grid
    from flforensics_flower.legacy import ForensicServer
    from flforensics_flower.mod import ForensicMod, forensic_mod
    from flforensics_flower.strategy import ForensicStrategy

__all__ = [
    "ForensicMod",
    "ForensicServer",
    "ForensicStrategy",
    "IncompatibleRepliesError",
    "forensic_mod",
    "guard_grid",
]
_HOMES = {
    "ForensicMod": "mod",
    "forensic_mod": "mod",
    "ForensicStrategy": "strategy",
    "ForensicServer": "legacy",
    "IncompatibleRepliesError": "exclusions",
    "guard_grid": "grid_guard",
}


def __getattr__(name: str) -> object:
    # `flf` loads this package without Flower, and a client has no use for the server's half.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("flwr") is None:
        raise ImportError(missing_extra(name, "flower"))
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
