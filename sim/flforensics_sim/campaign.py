"""Many random scenarios, on all cores, and what they add up to."""

import statistics
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flforensics_sim.checker import COMPLAINT, FATE
from flforensics_sim.parallel import map_seed_ranges
from flforensics_sim.scenario import RANDOM, draw
from flforensics_sim.simulation import Simulation, simulate
from flforensics_sim.truth import Outcome

_CHUNK_SUBMISSIONS = 1000
_LISTED_FAILURES = 100


@dataclass
class Totals:
    counts: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    actors: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    finality_s: list[float] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)

    def merge(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        self.verdicts.update(other.verdicts)
        for name, counts in other.actors.items():
            self.actors[name].update(counts)
        self.finality_s += other.finality_s
        self.failures = [*self.failures, *other.failures][:_LISTED_FAILURES]

    def add(self, simulation: Simulation) -> None:
        judgement, truth = simulation.judgement, simulation.world.truth
        self.verdicts[simulation.audit.verdict] += 1
        self.counts.update(
            missed=len(judgement.missed),
            honest_proven=len(judgement.honest_proven),
            double_finality=len(judgement.forks),
            witnessed=len(truth.witnessed),
            unrecovered=len(judgement.unrecovered),
        )
        for name in {score.deed.actor for score in judgement.scores} - {FATE, COMPLAINT}:
            scores = [s for s in judgement.scores if s.deed.actor == name]
            shown = [s for s in scores if s.observed and s.deed.outcome is not Outcome.NONE]
            row = self.actors[name]
            row["acted"] += 1
            if shown:
                row["observable"] += 1
                row["detected"] += all(score.detected for score in shown)
                row["attributed"] += all(score.attributed for score in shown)
                row["recovered"] += all(score.recovered for score in shown)
                row.update({score.deed.outcome.value for score in shown if score.detected})
        for number, certified_us in truth.certified_us.items():
            self.finality_s.append((certified_us - truth.closed_us[number]) / 1e6)

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, Any]:
        names = ("runs", "missed", "honest_proven", "double_finality", "crashed")
        cuts = statistics.quantiles(self.finality_s, n=100) if len(self.finality_s) > 1 else None
        return {
            **{name: self.counts[name] for name in (*names, "witnessed", "unrecovered")},
            "verdicts": dict(sorted(self.verdicts.items())),
            "finality_s": cuts and {f"p{p}": round(cuts[p - 1], 3) for p in (50, 90, 99)},
            "actors": {
                name: dict(sorted(row.items())) for name, row in sorted(self.actors.items())
            },
            "failures": self.failures,
        }


def replay_command(seed: int, clients: int | None, rounds: int | None, replay: bool = False) -> str:
    sizes = f" --clients {clients}" * bool(clients) + f" --rounds {rounds}" * bool(rounds)
    return f"flf sim run --scenario {RANDOM} --seed {seed}{sizes}" + " --replay" * replay


def run_seeds(
    seeds: range, clients: int | None = None, rounds: int | None = None, replay: bool = False
) -> Totals:
    totals = Totals()
    for seed in seeds:
        totals.counts["runs"] += 1
        try:
            simulation = simulate(draw(seed, clients, rounds, replay), seed)
        except Exception:
            totals.counts["crashed"] += 1
            problems = [traceback.format_exc(limit=-2)]
        else:
            totals.add(simulation)
            problems = simulation.judgement.problems
        if problems:
            command = replay_command(seed, clients, rounds, replay)
            totals.failures.append({"seed": seed, "problems": problems, "replay": command})
    return totals


def campaign(
    seeds: range,
    clients: int | None,
    rounds: int | None,
    workers: int | None,
    on_progress: Callable[[Totals], object],
    replay: bool = False,
) -> Totals:
    draw(seeds.start, clients, rounds)  # refuses bad sizes here, not in each worker
    size = max(1, _CHUNK_SUBMISSIONS // ((clients or 5) * (rounds or 4)))
    work, totals = partial(run_seeds, clients=clients, rounds=rounds, replay=replay), Totals()
    for part in map_seed_ranges(work, seeds, size, workers):
        totals.merge(part)
        on_progress(totals)
    return totals
