"""Runs Spin on the models of `spec/model`, in a folder of its own."""

import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

MODELS = Path(__file__).parents[2] / "spec" / "model"
ABSENT = [tool for tool in ("spin", "gcc") if shutil.which(tool) is None]
# Without partial order reduction, every interleaving is really visited.
FLAGS = ("-w", "-O1", "-DNOREDUCE", "-DNFAIR=3", "-DMEMLIM=1024")

Trace = tuple[str, ...]


@dataclass(frozen=True)
class Search:
    violated: bool
    exhaustive: bool
    states: int
    report: str = field(repr=False)


def claims(name: str) -> list[str]:
    return re.findall(r"^ltl (\w+)", (MODELS / f"{name}.pml").read_text(), re.M)


class Model:
    """`name`.pml, with a planted fault if one is named. `flags` are for the C compiler."""

    def __init__(self, folder: Path, name: str, fault: str | None = None, *flags: str) -> None:
        shutil.copytree(MODELS, folder, dirs_exist_ok=True)
        self._folder, self._file, self._flags = folder, f"{name}.pml", flags
        self._defines = [f"-D{fault}"] if fault else []

    def _run(self, *command: str) -> str:
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, timeout=600, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def search(self, claim: str, depth: int = 100_000) -> Search:
        if not (self._folder / "pan").exists():
            self._run("spin", *self._defines, "-a", self._file)
            self._run("gcc", *FLAGS, *self._flags, "-o", "pan", "pan.c")
        for trail in self._folder.glob("*.trail"):
            trail.unlink()
        # Only a liveness claim needs cycles, and with them weak fairness.
        cycles = ["-a", "-f"] if claim.startswith("liveness") else []
        report = self._run("./pan", "-n", "-w22", f"-m{depth}", *cycles, "-N", claim)

        def figure(pattern: str) -> str:
            found = re.search(pattern, report)
            assert found, report
            return found[1]

        assert figure(r"never claim\s+\+ \((\w+)\)") == claim, report
        # The exit status is 0 either way.
        violated = figure(r"errors: (\d+)") != "0"
        if violated:
            # An index out of range is an error too, but no violation of the claim.
            figure(r"pan:1: (acceptance cycle|assertion violated +!\()")
        cut = re.search("depth too small|Search not completed|out of memory|MEMLIM", report)
        exhaustive = "Full statespace search" in report and not cut
        return Search(violated, exhaustive, int(float(figure(r"(\S+) states, stored"))), report)

    def counterexample(self) -> Trace:
        """The steps that led to the last search's violation."""
        [trail] = self._folder.glob("*.trail")
        return _steps(self._run("spin", *self._defines, "-T", "-B", "-k", trail.name, self._file))

    def simulate(self, seeds: range, steps: int) -> list[Trace]:
        """One random walk for each seed. After `steps` it stops its faults, and is audited."""
        # Expanding the macros once, and not for each seed, saves most of the time.
        flags = ["-E", "-P", "-x", "c", f"-DSTEPS={steps}", *self._defines]
        (self._folder / "walk.pml").write_text(self._run("gcc", *flags, self._file))
        command = ["spin", "-Pcat", "-T", "-B", "-u100000"]
        return [_steps(self._run(*command, f"-n{seed}", "walk.pml")) for seed in seeds]


def _steps(output: str) -> Trace:
    assert not re.search("Error(?!: assertion violated)", output), output
    return tuple(line for line in output.splitlines() if re.match(r"[a-z][\w -]* ->", line))
