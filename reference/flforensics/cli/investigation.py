"""Commands that follow up an audit. Each loads its code when called, so that `flf` starts fast."""

from pathlib import Path
from typing import Annotated

import typer

from flforensics.cli.evidence import (
    Json,
    Keys,
    ModelFile,
    NotBefore,
    Paths,
    Replay,
    Trust,
    key_holder,
    open_files,
    read_not_before,
    show,
)
from flforensics.cli.exit_codes import DONE, FAILED, OF_VERDICT
from flforensics.errors import InputError
from flforensics.records.base import RefusedError
from flforensics.report.text import printable, verdict_line
from flforensics.stores.keys import read_public_key

proof = typer.Typer(
    no_args_is_help=True, help="Show anyone that an update was witnessed, used and anchored."
)


def trace(
    paths: Paths,
    trust: Trust,
    round_: Annotated[
        int | None, typer.Option("--round", min=1, help="This round's model.")
    ] = None,
    model: ModelFile = None,
    client: Annotated[str | None, typer.Option(help="A client's pseudonym.")] = None,
    as_json: Json = False,
    keys: Keys = None,
    replay: Replay = False,
    not_before: NotBefore = None,
) -> None:
    """List the updates that made a model: by default, the last.

    With --client, list the models that inherited its updates, and its signed history.
    """
    from flforensics import investigate
    from flforensics.report import answers

    if [round_, model, client].count(None) < 2:
        raise InputError("give only one of --round, --model and --client")
    not_before_us = read_not_before(not_before)
    files, authority = open_files(paths, trust, keys), read_public_key(trust)
    if client is not None:
        history = investigate.trace_client(files, authority, client, replay, not_before_us)
        show(as_json, answers.client_trace_json(history), answers.client_trace_lines(history))
        raise typer.Exit(OF_VERDICT[history.audit.verdict])
    which = investigate.digest_of_file(model) if model else round_
    lineage = investigate.trace_model(files, authority, which, replay, not_before_us)
    value = answers.model_trace_json(lineage) if as_json else None
    show(as_json, value, answers.model_trace_lines(lineage))
    raise typer.Exit(FAILED if lineage.is_initial else OF_VERDICT[lineage.audit.verdict])


def recover(
    paths: Paths,
    trust: Trust,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    as_: Annotated[str, typer.Option("--as", help="Who asks the escrow.")] = "investigator",
    as_json: Json = False,
    keys: Keys = None,
    replay: Replay = False,
    not_before: NotBefore = None,
) -> None:
    """Rebuild, from the witness's evidence, the records that the server's ledger lacks.

    If the charter names an escrow, also get back from it the updates that the server lacks.
    """
    from flforensics import investigate
    from flforensics.report import answers

    not_before_us = read_not_before(not_before)
    files, authority = open_files(paths, trust, keys), read_public_key(trust)
    recovery = investigate.recover(files, authority, replay, not_before_us)
    investigate.write_recovery(recovery, out)
    lines = list(answers.recovery_lines(recovery))
    updates: list[dict[str, object]] = []
    holder = key_holder(keys, trust) if recovery.escrow and recovery.wanted else None
    if holder is not None and recovery.escrow is not None:
        from flforensics.services.withdrawal import withdraw_all

        updates = withdraw_all(holder, as_, recovery.escrow, recovery.wanted, out)
        for update in updates:
            result = update["file"] or f"not from the escrow: {update['error']}"
            lines.append(f"round {update['round']}, {update['client']}: {result}")
    elif recovery.escrow and recovery.wanted:
        lines.append("The escrow may hold their bytes: name your folder with --federation.")
    update_count = sum(update["file"] is not None for update in updates)
    lines.append(answers.format_recovery_total(recovery, update_count, out))
    show(as_json, recovery.to_json() | {"updates": updates}, map(printable, lines))
    raise typer.Exit(FAILED if any(update["error"] for update in updates) else DONE)


@proof.command()
def make(
    paths: Paths,
    trust: Trust,
    client: Annotated[str, typer.Option(help="The client's pseudonym.")],
    round_: Annotated[int, typer.Option("--round", min=1, help="The round of its update.")],
    out: Annotated[Path, typer.Option(help="A new file.")],
    keys: Keys = None,
    not_before: NotBefore = None,
) -> None:
    """Write the proof for one update, from a run's evidence."""
    from flforensics.investigate import make_proof

    if out.exists():
        raise InputError(f"{out} exists; choose another name")
    not_before_us = read_not_before(not_before)
    files, authority = open_files(paths, trust, keys), read_public_key(trust)
    made, audit = make_proof(files, authority, client, round_, not_before_us)
    size = out.write_bytes(made.to_file())
    print(f"The run's audit: {verdict_line(audit)}")
    print(printable(f"Wrote {out} ({size} bytes)"))


@proof.command()
def verify(
    file: Annotated[Path, typer.Argument(help="A proof.")], trust: Trust, as_json: Json = False
) -> None:
    """Check a proof, with nothing but the authority's public key."""
    from flforensics.investigate import verify_proof
    from flforensics.records.proof import MAX_PROOF_BYTES, InclusionProof
    from flforensics.report.answers import proof_lines

    with file.open("rb") as stream:
        offered = InclusionProof.from_file(stream.read(MAX_PROOF_BYTES + 1))
    try:
        shown = verify_proof(offered, read_public_key(trust))
    except RefusedError as refusal:
        why = refusal.message
        show(as_json, {"valid": False, "error": why}, [printable(f"INVALID: {why}")])
        raise typer.Exit(FAILED) from None
    show(as_json, {"valid": True, **shown}, proof_lines(shown))
