"""The two properties that every generated run must have. Neither uses the auditor's code.

The recomputation follows `spec/aggregation.md` in plain Python, from the clients' own updates.
"""

import math
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np

from flforensics.records.evidence import EvidenceFile, Item
from flforensics.records.ledger import End, LedgerEntry, LedgerRow, Sealed, Summary
from flforensics.wire.model import model_digest

Weights = tuple[float, ...]

_MAX_FLOAT32 = 3.4028234663852886e38
_COUNT_LIMIT = 2**63 - 1
# For a strategy that is replayed within error bounds: 100 times the default `margin_ppb`.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class TrainingHistory:
    """What the parties computed, taken from their memory and not from the evidence."""

    initial_model: Weights
    declared_initial_digest: bytes  # the plan's, which a server chooses freely
    updates: Mapping[tuple[int, str], tuple[Weights, float]]  # with the count, by round and client
    # The clients that have a receipt, by round. `None` if the witness is dishonest.
    receipt_holders: Mapping[int, Collection[str]] | None
    models: Mapping[bytes, Weights]  # each global model that the server held, by digest
    is_exact: bool  # whether the strategy is `flf.fedavg`
    is_screening: bool


def find_framed_parties(audit: Mapping[str, Any], dishonest: Collection[str]) -> Iterator[str]:
    """Yield a message for each `proven` finding in `audit` against a party that is honest."""
    for finding in audit["findings"]:
        if finding["strength"] == "proven" and finding["party"] not in dishonest:
            yield f"{finding['party']} is honest, and {finding['rule']} says: {finding['message']}"


def find_model_mismatch(
    history: TrainingHistory, server_file: bytes, reported_model: str | None = None
) -> str | None:
    """Return how the ledger's final model differs from the recomputation; `None` if it does not.

    Only the order of aggregation, the detector's flags and the aborts come from the ledger.
    `reported_model` is the audit's `final_model`.
    """
    records = list(_iter_closing_records(server_file))
    if not records or not isinstance(records[-1], End):
        return "the server's ledger has no end record"
    model, is_trained = history.initial_model, False
    for summary in records:
        if isinstance(summary, Summary) and not summary.aborted:
            inputs = _list_inputs(history, summary)
            if isinstance(inputs, str):
                return f"round {summary.round}: {inputs}"
            model = _compute_average(model, inputs, history.is_exact) if inputs else model
            is_trained = is_trained or bool(inputs)
    final_digest = records[-1].model
    if not is_trained and reported_model is not None:
        return f"the audit reports the final model {reported_model}, and no update was aggregated"
    if reported_model not in (None, final_digest.hex()):
        return f"the audit reports the final model {reported_model}, expected {final_digest.hex()}"
    if final_digest == (compute_digest(model) if is_trained else history.declared_initial_digest):
        return None
    actual = history.models.get(final_digest)
    if not history.is_exact and actual is not None and _is_close(model, actual):
        return None
    return f"the final model is {actual or final_digest.hex()}, expected {model}"


def compute_digest(weights: Weights) -> bytes:
    """Return the digest of the simulator's model with these `weights`."""
    return model_digest({"weights": np.array(weights, np.float32)})


def _iter_closing_records(server_file: bytes) -> Iterator[Summary | End]:
    for item in EvidenceFile.scan("server", partial(BytesIO, server_file)).items():
        if isinstance(item, Item) and isinstance(item.body, LedgerRow):
            event = LedgerEntry.decode(item.body.entry).event
            if isinstance(event, Sealed):
                yield event.seal.record


def _list_inputs(history: TrainingHistory, summary: Summary) -> list[tuple[Weights, int]] | str:
    """Return the weights and counts to aggregate, or why the summary's are not the right ones."""
    dispositions = summary.dispositions
    clients: Collection[str] = [disposition.client for disposition in dispositions]
    if history.receipt_holders is not None:
        clients = history.receipt_holders.get(summary.round, ())
    screened = {d.client for d in dispositions if d.reason == "screened" and history.is_screening}
    inputs = {}
    for client in set(clients) - screened:
        if (update := history.updates.get((summary.round, client))) is None:
            return f"{client} has a receipt and sent no update"
        weights, count = update[0], round(update[1] * 1_000_000)
        if 0 < count < _COUNT_LIMIT and all(map(math.isfinite, weights)):
            inputs[client] = weights, count
    order = [dispositions[index].client for index in summary.order if index < len(dispositions)]
    if sorted(order) != sorted(inputs):
        return f"the server aggregated {order}, expected {sorted(inputs)}"
    return [inputs[client] for client in order]


def _compute_average(
    base: Weights, inputs: Sequence[tuple[Weights, int]], is_exact: bool
) -> Weights:
    """AGG-1 averages the differences from the base model; other strategies average the values."""
    total = sum(count for _, count in inputs)
    factors = [float(Fraction(count, total)) for _, count in inputs]
    average = []
    for index, base_value in enumerate(base):
        origin, step = base_value if is_exact else 0.0, 0.0
        for factor, (weights, _) in zip(factors, inputs, strict=True):
            step += factor * (weights[index] - origin)
        clamped = max(-_MAX_FLOAT32, min(_MAX_FLOAT32, origin + step))
        average.append(struct.unpack("f", struct.pack("f", clamped))[0])
    return tuple(average)


def _is_close(expected: Weights, actual: Weights) -> bool:
    pairs = zip(expected, actual, strict=True)
    return all(abs(first - second) <= _TOLERANCE * max(1, abs(first)) for first, second in pairs)
