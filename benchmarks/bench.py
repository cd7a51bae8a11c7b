"""`make bench`: the figures of docs/performance.md, as medians of interleaved repeats."""

import argparse
import compileall
import json
import os
import random
import shutil
import sys
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import witness
from crowd import random_model, record_run
from process import FLF, measure

from flforensics.roles.server import Server
from flforensics.stores.export import export_run, find_run
from flforensics.stores.federation import Federation
from flforensics.wire.model import model_digest
from flforensics_flower.isolation import OFFLINE

ROOT = Path(__file__).parent.parent
CLIENTS, SMALL, LARGE = 1000, 100_000, 1_000_000
AT_MOST = {
    "fco": 0.02,
    "art_ms": 0.025,
    "audit_peak_mb": 300,
    "audit_growth": 1.15,
    "receipt_p99_ms": 25,
    "mod_import_ms": 100,
    "cli_start_ms": 400,
}
AT_LEAST = {"witness_vs_stock": 3, "audit_vs_stock": 2, "digest_vs_limit": 0.85}
IMPORT = """import time, flwr.app, flwr.clientapp
start = time.perf_counter()
from flforensics_flower import forensic_mod
print(time.perf_counter() - start)"""


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._repeats = options, range(options.repeats)
        self.samples: dict[str, list[float]] = defaultdict(list)

    def _note(self, **figures: float) -> None:
        print(*(f"{key} {value:.4g}" for key, value in figures.items()), sep=", ", file=sys.stderr)
        for key, value in figures.items():
            self.samples[key].append(value)

    def _compare(self, ratio: str, ours: float, part: str, theirs: str) -> None:
        if self._options.yardstick:
            found = json.loads(measure(sys.executable, self._options.yardstick, part).output)
            self._note(**found, **{ratio: ours / found[theirs]})

    def _kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """Inputs take minutes to make, so they stay for the next time."""
        folder = self._options.work / name
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (folder / "complete").touch()
        return folder

    def _run_of(self, submissions: int) -> Path:
        def make(folder: Path) -> None:
            export_run(record_run(folder, CLIENTS, submissions // CLIENTS), folder)

        return self._kept(str(submissions), make)

    def inputs(self) -> None:
        for submissions in (SMALL, LARGE):
            self._run_of(submissions)

    def witness(self) -> None:
        with witness.rig() as rig:
            rig.round()
            for _ in self._repeats:
                rate = rig.round()[0]
                self._note(receipts_per_s=rate, receipt_p99_ms=rig.round(rate / 2)[1])
                self._compare("witness_vs_stock", rate, "witness", "stock_witness_receipts_per_s")

    def _audit(self, submissions: int, memory: bool = False) -> tuple[float, float]:
        folder = self._run_of(submissions)
        arguments = ("audit", folder, "--trust", folder / "trust.pub", "--json")
        seconds, peak_mb, output = measure(*FLF, *arguments, memory=memory)
        return json.loads(output)["coverage"]["receipts"] / seconds, peak_mb

    def audit(self) -> None:
        for _ in self._repeats:
            rate = self._audit(SMALL)[0]
            self._note(audit_submissions_per_s=rate)
            self._compare("audit_vs_stock", rate, "audit", "stock_audit_submissions_per_s")
        files = (self._run_of(SMALL) / "evidence").iterdir()
        self._note(evidence_bytes_per_submission=sum(f.stat().st_size for f in files) / SMALL)

    def growth(self) -> None:
        before = self._audit(SMALL)[0]
        for _ in range(self._options.long_repeats):
            (large, peak_mb), after = self._audit(LARGE, memory=True), self._audit(SMALL)[0]
            self._note(audit_growth=(before + after) / 2 / large, audit_peak_mb=peak_mb)
            before = after

    def retrieval(self) -> None:
        federation = Federation(self._run_of(LARGE))
        path = federation.charter_path(find_run(federation, None))
        with federation.run("server", path, "reader") as means:
            server, names = Server(means), federation.config.clients
            for _ in self._repeats:
                numbers = random.choices(range(1, LARGE // CLIENTS + 1), k=20_000)
                places = [(number, random.choice(names)) for number in numbers]
                start = time.perf_counter()
                right = all(server.entry(*at).event.disposition.client == at[1] for at in places)
                art_ms = (time.perf_counter() - start) * 1000 / len(places)
                assert right
                self._note(art_ms=art_ms)

    def digest(self) -> None:
        from flforensics_flower.arrays import model_of, record_of

        record = record_of(random_model(10**9))
        for _ in self._repeats:
            start = time.perf_counter()
            model_digest(model_of(record))
            rate = 1 / (time.perf_counter() - start)
            self._note(digest_gb_per_s=rate)
            self._compare("digest_vs_limit", rate, "limits", "limit_sha256_gb_per_s_all_cores")
        tracemalloc.start()
        model_digest(model_of(record))
        self._note(digest_allocated_mb=tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()

    def start(self) -> None:
        run = self._kept("demo", lambda folder: measure(*FLF, "demo", "--out", folder)) / "honest"
        for _ in self._repeats:
            audited = measure(*FLF, "audit", run, "--trust", run / "trust.pub")
            imported = measure(sys.executable, "-c", IMPORT)
            self._note(
                cli_start_ms=audited.seconds * 1e3, mod_import_ms=float(imported.output) * 1e3
            )

    def overhead(self) -> None:
        from overhead import Preset

        preset = Preset(self._options.data)
        for repeat in range(self._options.long_repeats):
            order = (True, False) if repeat % 2 else (False, True)
            took = {evidence: preset.seconds(evidence) for evidence in order}
            fco, inside = took[True] / took[False] - 1, preset.layer_seconds() / took[False]
            self._note(fco=fco, fco_in_layer=inside, training_s=took[False])


PARTS = ("witness", "audit", "growth", "retrieval", "digest", "start", "overhead")


def _table(samples: dict[str, list[float]]) -> None:
    print(f"{'':34}{'median':>10}{'lowest':>10}{'highest':>10}  target")
    for key, values in samples.items():
        middle, target = median(values), ""
        if key in AT_MOST:
            target = f"<= {AT_MOST[key]}" + ", missed" * (middle > AT_MOST[key])
        if key in AT_LEAST:
            target = f">= {AT_LEAST[key]}" + ", missed" * (middle < AT_LEAST[key])
        print(f"{key:34}{middle:10.5g}{min(values):10.5g}{max(values):10.5g}  {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("inputs", *PARTS), default=PARTS)
    parser.add_argument("--yardstick", type=Path, help="without it, the ratios are left out")
    parser.add_argument("--data", type=Path, help="where MNIST is, as for flf experiment")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--long-repeats", type=int, default=3, help="of growth and overhead")
    parser.add_argument("--work", type=Path, default=ROOT / "build/bench")
    parser.add_argument("--out", type=Path, default=ROOT / "build/bench.json")
    options = parser.parse_args()
    os.environ.update(OFFLINE)
    for package in ("reference/flforensics", "fl_integration/flforensics_flower"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as an install does
    bench = Bench(options)
    for part in options.only:
        getattr(bench, part)()
    _table(bench.samples)
    medians = {key: median(values) for key, values in bench.samples.items()}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(medians | {"samples": bench.samples}, indent=2) + "\n")


if __name__ == "__main__":
    main()
