"""Importing this package enters every built-in adversary in the catalogue."""

from flforensics_sim.adversaries import (
    arithmetic,
    client,
    custody,
    invitation,
    ledger,
    outside,
    server,
    validator,
    witness,
)

__all__ = [
    "arithmetic",
    "client",
    "custody",
    "invitation",
    "ledger",
    "outside",
    "server",
    "validator",
    "witness",
]
