"""The answers of `flforensics.investigate`, as plain text and JSON."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flforensics.audit import Audit
from flforensics.investigate import ClientTrace, ModelMatch, ModelTrace, Recovery
from flforensics.investigate.deployed import Match
from flforensics.investigate.inquiry import KeyEvent, Output, get_verdict_json
from flforensics.report.contents import timestamp, to_json
from flforensics.report.run_summary import (
    INITIAL_MODEL,
    describe_as_of,
    describe_selection,
    format_count,
)
from flforensics.report.text import field, in_rounds, printable, verdict_line
from flforensics.report.wording import STATES
from flforensics.wire import ed25519

PROOF_LIMIT = (
    "whether a key had been revoked or stolen, and the server's arithmetic; an audit checks those"
)


def model_sentence(model: ModelMatch) -> str:
    rounds = in_rounds(model.rounds)
    final = ", the run's final model" * model.is_final
    return {
        Match.ANCHORED: f"The model file is the anchored output of {rounds}{final}.",
        Match.UNANCHORED: f"The model file is NOT confirmed: the server signed it as the output of "
        f"{rounds}, but no final anchor backs that.",
        Match.INITIAL: f"The model file is NOT a trained model: it is {INITIAL_MODEL}.",
        Match.NONE: "The model file is NOT the output of any round of this run. Tensor names, "
        "types, shapes and values must all be the same.",
        Match.UNKNOWN: "The model file is NOT confirmed: no round in this evidence made it, but "
        "the evidence does not show every round's model.",
    }[model.match]


def named(audit: Audit, party: str) -> str:
    name = audit.coverage.names.get(party)
    return party if name in (None, party) else f"{party} ({name})"


def _heading(audit: Audit) -> Iterator[str]:
    yield verdict_line(audit)
    if audit.verdict != "verified":
        yield "Only authentic records count below. `flf audit` lists the findings."
    yield ""
    yield field("As of", describe_as_of(audit))


def _output_json(output: Output) -> dict[str, Any]:
    return vars(output) | {"model": output.model.hex()}


def model_trace_json(trace: ModelTrace) -> dict[str, Any]:
    steps = [
        _output_json(step.output)
        | {"updates": [{k: to_json(v) for k, v in used._asdict().items()} for used in step.used]}
        | {"unbacked": step.unbacked}
        for step in trace.steps
    ]
    model = {key: steps[-1][key] for key in ("model", "round", "anchored")}
    rest = {"complete": trace.is_complete, "rounds": steps, "names": trace.audit.coverage.names}
    may_select = bool(describe_selection(trace.audit.coverage))
    caveats = {"is_initial": trace.is_initial, "strategy_may_select": may_select}
    return get_verdict_json(trace.audit) | model | caveats | rest


def model_trace_lines(trace: ModelTrace) -> Iterator[str]:
    yield from _heading(trace.audit)
    outputs = [step.output for step in trace.steps]
    used: dict[str, list[int]] = defaultdict(list)
    flagged: dict[str, list[int]] = defaultdict(list)
    for step in trace.steps:
        for update in step.used:
            used[update.client].append(step.output.round)
            flagged[update.client] += [step.output.round] * update.flagged
    yield from _format_origin(trace)
    if not trace.is_complete:
        gap = f"round {outputs[0].round} started from a model that no authentic record explains"
        yield field("Incomplete", gap)
    yield from _unanchored(outputs)
    label = "Given" if describe_selection(trace.audit.coverage) else "Used"
    for client in sorted(used, key=lambda name: (len(name), name)):
        flags = f"; flagged in {in_rounds(flagged[client])}" if flagged[client] else ""
        yield field(label, f"{named(trace.audit, client)} in {in_rounds(used[client])}{flags}")
    for step in trace.steps:
        if step.unbacked:
            claim = f"round {step.output.round}'s summary also names {', '.join(step.unbacked)}"
            yield field("No receipt", claim)


def _format_origin(trace: ModelTrace) -> Iterator[str]:
    outputs = [step.output for step in trace.steps]
    digest = outputs[-1].model.hex()
    if trace.is_initial:
        yield field("Model", digest)
        yield field("Not trained", f"This is {INITIAL_MODEL}.")
        return
    changed_rounds = [output.round for output in outputs if output.changed]
    yield field("Model", f"{digest} (round {changed_rounds[-1]})" if changed_rounds else digest)
    clients = [update.client for step in trace.steps for update in step.used]
    inputs = (
        f"{format_count(len(clients), 'update')} by {format_count(len(set(clients)), 'client')}"
    )
    if clients:
        inputs += f", in {in_rounds(step.output.round for step in trace.steps if step.used)}"
    if caveat := describe_selection(trace.audit.coverage):
        yield field("Inputs", f"{inputs}. {caveat}")
    else:
        yield field("Made from", inputs)
    if unchanged_rounds := [output.round for output in outputs if not output.changed]:
        yield field("Unchanged", f"no update changed the model in {in_rounds(unchanged_rounds)}")


def _unanchored(outputs: list[Output]) -> Iterator[str]:
    if rounds := [output.round for output in outputs if not output.anchored]:
        yield field("Not anchored", f"{in_rounds(rounds)}: signed by the server alone")


def key_id(event: KeyEvent) -> str:
    return ed25519.key_id(event.statement.public_key).hex()


def client_trace_json(trace: ClientTrace) -> dict[str, Any]:
    history = [
        {
            "round": turn.round,
            "state": turn.state.name.lower(),
            "anchored": turn.anchored,
            "updates": [each.to_json() for each in turn.updates],
            "records": [to_json(signed) for signed in turn.records],
        }
        for turn in trace.history
    ]
    return get_verdict_json(trace.audit) | {
        "client": trace.client,
        "name": trace.audit.coverage.names.get(trace.client),
        "inherited": list(map(_output_json, trace.inherited)),
        "undetermined": list(map(_output_json, trace.undetermined)),
        "keys": [vars(event) | {"statement": to_json(event.statement)} for event in trace.keys],
        "history": history,
    }


def client_trace_lines(trace: ClientTrace) -> Iterator[str]:
    yield from _heading(trace.audit)
    yield field("Client", named(trace.audit, trace.client))
    reached = f"the models of {in_rounds(output.round for output in trace.inherited)}"
    if trace.inherited and (caveat := describe_selection(trace.audit.coverage)):
        yield field("May be in", f"{reached}. {caveat}")
    else:
        yield field(
            "Inherited by", reached if trace.inherited else "no model, by authentic records"
        )
    if trace.undetermined:
        rounds = in_rounds(output.round for output in trace.undetermined)
        yield field("Undetermined", f"the models of {rounds}: their descent is not fully shown")
    yield from _unanchored(trace.inherited)
    for event in trace.keys:
        change = f"{event.statement.action} {key_id(event)[:12]} at {timestamp(event.time_us)}"
        stolen = ", reported compromised" * (event.statement.compromised_since is not None)
        yield field("Key", change + stolen)
    for turn in trace.history:
        notes = [STATES[turn.state].label.lower()]
        for told in filter(None, (each.disposition for each in turn.updates)):
            notes += filter(None, [told.reason, "flagged" * told.flagged])
        yield field(
            f"Round {turn.round}", ", ".join(notes + ["not anchored"] * (not turn.anchored))
        )
        for signed in turn.records:
            values = vars(signed.record)
            facts = [f"update {values['update'].hex()[:12]}"] if "update" in values else []
            facts += [timestamp(values["time_us"]) if "time_us" in values else values["reason"]]
            yield field("", f"{signed.record.tag} {signed.id.hex()[:12]}: {', '.join(facts)}")


def recovery_lines(recovery: Recovery) -> Iterator[str]:
    yield from _heading(recovery.audit)
    for lost in recovery.lost:
        receipt, told = lost.witnessed.receipt.record, lost.disposition
        lacking = "the anchored summary omits it" if lost.summary else "no anchored summary"
        fate = f"anchored as {told.status}" if told else lacking
        who = named(recovery.audit, receipt.client)
        yield field(f"Round {receipt.round}", f"{who}: commitment and receipt; {fate}")
    if not recovery.lost:
        yield "The server's ledger lacks no commitment or receipt that these files hold."


def format_recovery_total(recovery: Recovery, update_count: int, output_directory: Path) -> str:
    """Return the last line of `flf recover`. `update_count` updates came from the escrow."""
    parts = []
    if recovery.lost:
        parts.append(f"the commitment and receipt of {format_count(len(recovery.lost), 'update')}")
    if update_count:
        parts.append(f"{format_count(update_count, 'update')} from the escrow")
    total = "Nothing was recovered."
    if parts:
        total = f"Recovered {', and '.join(parts)} into {output_directory}."
    if unrecovered_count := len(recovery.wanted) - update_count:
        total += f" The tensors of {format_count(unrecovered_count, 'update')} were not recovered."
    return total


def proof_lines(shown: dict[str, Any]) -> Iterator[str]:
    whose = f"{shown['client']}'s update in round {shown['round']}"
    yield printable(f"VALID. {whose} was witnessed, used and anchored.")
    yield ""
    yield field("Run", shown["experiment"])
    yield field("Update", shown["update"])
    yield field("Witnessed", timestamp(shown["witnessed_us"]))
    yield field("Anchor", shown["anchor"])
    yield field("Not checked", PROOF_LIMIT)
