"""Runs generated seeds, applies the oracles to their audits, and adds up the results."""

import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from flforensics.audit import Audit, audit
from flforensics.errors import InputError
from flforensics_sim.generative.adversary import GenerativeAdversary
from flforensics_sim.generative.oracles import find_framed_parties, find_model_mismatch
from flforensics_sim.generative.world import GenerativeWorld, create_world
from flforensics_sim.parallel import map_seed_ranges
from flforensics_sim.simulation import scan

_CHUNK_RUNS = 100
_MAX_LISTED_FAILURES = 100
_COUNT_NAMES = (
    *("runs", "mutated_runs", "missed", "honest_proven", "crashed"),
    *("recomputed", "substituted", "future_ids"),
)


@dataclass
class GeneratedRun:
    """`audit` is `None` if the auditor refused the files as input, or anything crashed."""

    world: GenerativeWorld | None = None
    audit: Audit | None = None
    verdict: str = "crashed"
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def run_seed(seed: int) -> GeneratedRun:
    """Simulate `seed`, audit it with a replay, and apply both oracles."""
    result = GeneratedRun()
    try:
        with np.errstate(all="ignore"):  # the simulated training overflows on extreme entries
            result.world = world = create_world(seed)
            world.run()
        try:
            result.audit = audit(scan(world.truth.files), world.authority.public_key, replay=True)
        except InputError as error:
            world.stage.log(f"the auditor refuses the files: {error}")
            result.verdict = "refused"
            return result
        result.verdict = result.audit.verdict.value
        _apply_oracles(result, world, result.audit.to_json())
    except Exception:
        result.counts["crashed"] += 1
        result.problems.append(traceback.format_exc(limit=-4))
    return result


def _apply_oracles(result: GeneratedRun, world: GenerativeWorld, report: dict[str, Any]) -> None:
    result.problems += find_framed_parties(report, world.truth.dishonest)
    result.counts["honest_proven"] = int(bool(result.problems))
    if report["verdict"] == "verified":
        result.counts["recomputed"] = 1
        server_file = world.truth.files[world.stage.terms.server]
        reported_model = report["coverage"]["final_model"]
        mismatch = find_model_mismatch(world.get_history(), server_file, reported_model)
        if mismatch is not None:
            result.counts["missed"] = 1
            result.problems.append(f"the verdict is verified, and {mismatch}")


@dataclass
class Statistics:
    """Each table counts runs by verdict. A run counts once in each row that applies to it."""

    counts: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    proven_rules: Counter[str] = field(default_factory=Counter)
    rows: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # table, row, verdict
    failures: list[dict[str, Any]] = field(default_factory=list)
    cpu_s: float = 0

    def add_run(self, seed: int, run: GeneratedRun) -> None:
        """Count `run`, and list it if it failed."""
        self.counts.update(run.counts, runs=1)
        self.verdicts[run.verdict] += 1
        if run.problems:
            command = f"flf sim generate --seed {seed}"
            self.failures.append({"seed": seed, "problems": run.problems, "replay": command})
        if run.audit is not None:
            self.proven_rules.update({f.code for f in run.audit.findings if f.strength == "proven"})
        if (world := run.world) is None:
            return
        rows = {("faults", name) for name, _ in world.scenario.actors}
        for role, site, field_path in world.mutations:
            rows |= {("roles", role), ("sites", f"{role} {site.kind} {site.name}")}
            rows |= {("fields", field_path)} if field_path else set()
        self.rows.update((*row, run.verdict) for row in rows)
        adversaries = cast(list[GenerativeAdversary], world.adversaries)
        future_ids = {each for a in adversaries for each in a.mutator.future_ids}
        self.counts.update(
            mutated_runs=int(bool(world.mutations)),
            substituted=int(("sites", "server model output") in rows),
            future_ids=sum(signed.id in future_ids for signed in world.pool.records),
        )

    def merge(self, other: "Statistics") -> None:
        """Add the runs of `other`."""
        self.counts.update(other.counts)
        self.verdicts.update(other.verdicts)
        self.proven_rules.update(other.proven_rules)
        self.rows.update(other.rows)
        self.failures = [*self.failures, *other.failures][:_MAX_LISTED_FAILURES]
        self.cpu_s += other.cpu_s

    def to_json(self) -> dict[str, Any]:
        """Return the statistics. Those of disjoint seed ranges add up, key by key."""
        tables: dict[str, Any] = {
            n: defaultdict(dict) for n in ("roles", "sites", "fields", "faults")
        }
        for (table, row, verdict), count in sorted(self.rows.items()):
            tables[table][row][verdict] = count
        return {
            **{name: self.counts[name] for name in _COUNT_NAMES},
            "cpu_s": round(self.cpu_s, 2),
            "verdicts": dict(sorted(self.verdicts.items())),
            "proven_rules": dict(sorted(self.proven_rules.items())),
            **tables,
            "failures": self.failures,
        }


def run_seeds(seeds: range) -> Statistics:
    """Run `seeds` in this process."""
    statistics, start_s = Statistics(), time.process_time()
    for seed in seeds:
        statistics.add_run(seed, run_seed(seed))
    statistics.cpu_s = time.process_time() - start_s
    return statistics


def run_in_parallel(
    seeds: range, workers: int | None, on_progress: Callable[[Statistics], object]
) -> Statistics:
    """Run `seeds` in `workers` processes; by default, one for each core."""
    statistics = Statistics()
    for part in map_seed_ranges(run_seeds, seeds, _CHUNK_RUNS, workers):
        statistics.merge(part)
        on_progress(statistics)
    return statistics
