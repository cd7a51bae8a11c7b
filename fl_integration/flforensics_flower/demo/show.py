"""The demo from start to verdicts."""

import shlex
import tempfile
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from flforensics.audit import Audit, Strength, Verdict
from flforensics.errors import ForensicsError, InputError
from flforensics.investigate import inquire
from flforensics.report.page import write_page
from flforensics.report.text import METRIC_NAMES, grouped, in_rounds, printable, ratio
from flforensics.roles.authority import default_terms
from flforensics.services.process import serving
from flforensics.stores.export import export_run
from flforensics.stores.files import TRUST_FILE, open_evidence
from flforensics.stores.founding import found, pseudonyms
from flforensics.stores.keys import read_public_key
from flforensics_flower.demo.setup import BACKDOOR, CLIENTS, LABEL_FLIPPER, ROUNDS
from flforensics_flower.demo.tamper import drop_one_update
from flforensics_flower.progress import follow
from flforensics_sim.scores import write_truth

REPORT_FILE = "report.html"
COLOURS = {Verdict.VERIFIED: "green", Verdict.UNRESOLVED: "yellow", Verdict.VIOLATED: "red"}


def show(out: Path) -> None:
    honest, tampered = out / "honest", out / "tampered"
    if honest.exists() or tampered.exists():
        raise InputError(f"{out} already holds a demo's evidence; choose another folder")
    out.mkdir(parents=True, exist_ok=True)
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(
        f"Training LeNet on Fashion-MNIST under Flower, with {CLIENTS} clients.\n"
        f"client-{LABEL_FLIPPER} flips labels and client-{BACKDOOR} plants a backdoor."
    )
    with tempfile.TemporaryDirectory() as folder:
        federation = found(Path(folder), pseudonyms(CLIENTS), default_terms())
        with serving(federation.folder):
            accuracy = _train(federation.folder, out / "flower.log", console)
        export_run(federation, honest)
        write_truth(
            honest, {f"client-{n}": range(1, ROUNDS + 1) for n in (LABEL_FLIPPER, BACKDOOR)}
        )
        number, victim = drop_one_update(federation, honest, tampered)
    console.print(
        f"Test accuracy: {accuracy:.1%}\n\nIn a copy, the server dropped {victim}'s record from "
        f"round {number}, then rehashed and re-signed its chain."
    )
    audits = [_audit(bundle) for bundle in (honest, tampered)]
    console.print(_side_by_side(audits))
    console.print("Open the reports in a browser:")
    for bundle in (honest, tampered):
        console.print(f"  {printable(bundle / REPORT_FILE)}", soft_wrap=True)
    console.print("Audit them yourself:")
    for bundle in (honest, tampered):
        command = ["flf", "audit", str(bundle / "evidence"), "--trust", str(bundle / TRUST_FILE)]
        console.print(f"  {printable(shlex.join(command))}", soft_wrap=True)
    if [result.verdict for result in audits] != [Verdict.VERIFIED, Verdict.VIOLATED]:
        raise ForensicsError("the verdicts are not the expected ones")


def _audit(bundle: Path) -> Audit:
    inquiry = inquire(open_evidence([bundle]), read_public_key(bundle / TRUST_FILE))
    write_page(bundle / REPORT_FILE, inquiry)
    return inquiry.audit


def _train(federation: Path, log: Path, console: Console) -> float:
    module = "flforensics_flower.demo.simulate"
    reported = follow(
        module, federation, rounds=ROUNDS, measure="accuracy", log=log, console=console
    )
    if ROUNDS not in reported:
        raise ForensicsError(f"training failed; see {log}")
    return reported[ROUNDS]


def _side_by_side(audits: list[Audit]) -> Table:
    table = Table("", "honest/", "tampered/", show_lines=True)
    table.add_row("Verdict", *(Text(a.verdict, f"bold {COLOURS[a.verdict]}") for a in audits))
    values = [result.metrics.values() for result in audits]
    columns = ("\n".join(ratio(each[key]) for key in METRIC_NAMES) for each in values)
    table.add_row("\n".join(METRIC_NAMES.values()), *columns)
    table.add_row("Findings", *map(_findings, audits))
    table.add_row("Flagged by\nthe detector", *map(_flags, audits))
    return table


def _findings(result: Audit) -> Text:
    groups = grouped(f for f in result.findings if f.strength is not Strength.STATISTICAL)
    lines = [f"{f.strength}, {in_rounds(rounds)}: {f.message}" for f, rounds in groups]
    return Text("\n".join(lines) or "none")


def _flags(result: Audit) -> Text:
    flags = Counter(f.party for f in result.findings if f.strength is Strength.STATISTICAL)
    return Text("\n".join(f"{who} in {n} of {ROUNDS}" for who, n in flags.most_common()) or "none")
