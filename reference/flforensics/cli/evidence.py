"""Commands that judge or show evidence files, and the one place that opens them."""

import gc
import json
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flforensics.audit import audit as audit_files
from flforensics.cli.exit_codes import DONE, FAILED, OF_VERDICT, UNRESOLVED
from flforensics.cli.moments import read_time
from flforensics.errors import InputError
from flforensics.records.base import SECOND_US
from flforensics.records.evidence import EvidenceFile
from flforensics.report import contents, text
from flforensics.stores.files import open_evidence
from flforensics.stores.keys import read_public_key
from flforensics.wire.ed25519 import Signer

if TYPE_CHECKING:
    from flforensics.stores.federation import Federation

Paths = Annotated[list[Path], typer.Argument(help="Evidence files, or folders that hold them.")]
Trust = Annotated[Path, typer.Option(help="The authority's public key, obtained from it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Keys = Annotated[
    Path | None,
    typer.Option(
        "--federation",
        envvar="FLF_FEDERATION",
        metavar="DIR",
        help="Where your key is, for a private export.",
    ),
]
ModelFile = Annotated[
    Path | None, typer.Option(help="A model: safetensors, npz, or a torch state dict.")
]
Replay = Annotated[
    bool, typer.Option("--replay", help="Recompute each round from the retained updates.")
]
NotBefore = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Treat a file that was exported before TIME as missing."),
]

_OF_MATCH = {"anchored": DONE, "unanchored": UNRESOLVED, "unknown": UNRESOLVED}


def key_holder(folder: Path | None, trust: Path | None) -> "Federation | None":
    """The federation folder that was named, or else the one that the trust file is in."""
    from flforensics.cli.protection import attended
    from flforensics.stores.config import CONFIG_FILE

    if folder is None and trust is not None and (trust.parent / CONFIG_FILE).exists():
        folder = trust.parent
    return attended(folder) if folder else None


def open_files(paths: list[Path], trust: Path | None, folder: Path | None) -> list[EvidenceFile]:
    """Every command that reads evidence opens it here. Only an encrypted file needs a folder."""

    @cache
    def find_key(key_id: bytes) -> Signer | None:
        holder = key_holder(folder, trust)
        return holder.any_key(key_id) if holder else None

    return open_evidence(paths, find_key)


def read_not_before(text: str | None) -> int | None:
    """Return the value of `--not-before` in microseconds since the Unix epoch.

    Raises:
        InputError: `text` is not a time, or is ambiguous.
    """
    return None if text is None else round(read_time(text).timestamp() * SECOND_US)


def show(as_json: bool, value: object, lines: Iterable[str]) -> None:
    print(json.dumps(value) if as_json else "\n".join(lines))


def audit(
    paths: Paths,
    trust: Trust,
    as_json: Json = False,
    html: Annotated[Path | None, typer.Option(help="Also write the report as one page.")] = None,
    replay: Replay = False,
    model: ModelFile = None,
    keys: Keys = None,
    not_before: NotBefore = None,
) -> None:
    """Judge a run from its evidence files and the authority's public key.

    With --model, also say whether that model is the anchored output of a round.
    """
    not_before_us = read_not_before(not_before)
    files, authority = open_files(paths, trust, keys), read_public_key(trust)
    if not replay:
        gc.set_threshold(100_000)  # records hold no cycles, and a large round has many
    if html is None and model is None:
        result = audit_files(files, authority, replay, not_before_us)
        show(as_json, result.to_json(), text.audit_lines(result))
        raise typer.Exit(OF_VERDICT[result.verdict])

    from flforensics import investigate
    from flforensics.report.answers import model_sentence

    if html is not None:
        _check_target(html)
    digest = investigate.digest_of_file(model) if model else None
    inquiry = investigate.inquire(files, authority, replay, not_before_us=not_before_us)
    result, codes = inquiry.audit, {OF_VERDICT[inquiry.audit.verdict]}
    match = investigate.match_model(inquiry, digest) if digest else None
    if match is None:
        show(as_json, result.to_json(), text.audit_lines(result))
    else:
        value = result.to_json() | {"model": vars(match)}
        show(as_json, value, text.audit_lines(result, model_sentence(match)))
        codes.add(_OF_MATCH.get(match.match, FAILED))
    if html is not None:
        from flforensics.report.page import write_page

        write_page(html, inquiry, match)
    raise typer.Exit(FAILED if FAILED in codes else max(codes))


def _check_target(html: Path) -> None:
    """Before a long audit; and a slip of the shell must not overwrite evidence."""
    if not html.parent.is_dir():
        raise InputError(f"{html.parent} is not a folder")
    if html.is_dir() or (html.is_file() and html.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{html} exists and is not an .html file; choose another name")


def inspect(
    paths: Paths,
    round_: Annotated[int | None, typer.Option("--round", help="Show this round only.")] = None,
    as_json: Json = False,
    keys: Keys = None,
) -> None:
    """Show what evidence files hold, without checking any signature."""
    files = open_files(paths, None, keys)
    if as_json:
        for index, file in enumerate(files):
            sys.stdout.write(", " if index else "[")
            sys.stdout.writelines(contents.encode_file_json(file, round_))
        print("]")
        return
    for file in files:
        for line in contents.file_lines(file, round_):
            print(line)
