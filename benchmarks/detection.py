"""False accusations, the cost of screening and detection rates of `flf.peer` and `mad`.

The thresholds of `flf.peer` were chosen on seeds below 1100, which the default seeds exclude.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

import numpy as np
from numpy_federation import (
    ATTACKS,
    NumpyFederation,
    add_outlier_site,
    load_datasets,
    sample_config,
)

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.peer import PeerDetector
from flforensics.audit.accusations import stands_accused


@dataclass
class FlagCounts:
    """The rounds in which each site was assessed and flagged."""

    assessed: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)

    def add_round(self, sites: Sequence[str], flags: Sequence[bool]) -> None:
        """Count one round, with an element of `flags` for each of `sites`."""
        self.assessed.update(sites)
        self.flagged.update(site for site, flag in zip(sites, flags, strict=True) if flag)

    def get_accused(self) -> set[str]:
        """Return the sites that meet the audit's rule for an accusation."""
        return {s for s, count in self.flagged.items() if stands_accused(count, self.assessed[s])}


@dataclass(frozen=True)
class RunResult:
    accuracy: float
    counts_by_detector: dict[str, FlagCounts]


def run_unscreened(
    federation: NumpyFederation, attack_by_site: dict[int, str] | None = None
) -> RunResult:
    """Train with plain FedAvg, and let both detectors assess the same updates."""
    detectors = (PeerDetector(), MadDetector())
    counts = {detector.name: FlagCounts() for detector in detectors}
    streaks = {detector.name: {} for detector in detectors}
    model = federation.initial_model
    for result in federation.run_rounds(None, attack_by_site):
        model, sites = result.output, [update.client for update in result.updates]
        for detector in detectors:
            assessments = detector.assess(result.base, result.updates, streaks[detector.name])
            streaks[detector.name] = {s: a.streak for s, a in zip(sites, assessments, strict=True)}
            counts[detector.name].add_round(sites, [a.flagged for a in assessments])
    return RunResult(federation.compute_accuracy(model), counts)


def run_screened(
    federation: NumpyFederation,
    detector: Detector,
    unscreened: RunResult,
    attack_by_site: dict[int, str] | None = None,
) -> RunResult:
    """Train without the flagged updates. With no flag, the run is identical to `unscreened`."""
    if not unscreened.counts_by_detector[detector.name].flagged:
        return unscreened
    counts, model = FlagCounts(), federation.initial_model
    for result in federation.run_rounds(detector, attack_by_site):
        model = result.output
        counts.add_round([update.client for update in result.updates], result.flags)
    return RunResult(federation.compute_accuracy(model), {detector.name: counts})


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_honest_runs(label: str, federations: Sequence[NumpyFederation]) -> None:
    """Print a row for each detector, without and with screening."""
    baselines = [run_unscreened(federation) for federation in federations]
    pairs = list(zip(federations, baselines, strict=True))
    for detector in (PeerDetector(), MadDetector()):
        screened = [run_screened(federation, detector, baseline) for federation, baseline in pairs]
        for screening, results in (("off", baselines), ("on", screened)):
            counts = [result.counts_by_detector[detector.name] for result in results]
            flag_count = sum(each.flagged.total() for each in counts)
            update_count = sum(each.assessed.total() for each in counts)
            losses = [b.accuracy - r.accuracy for b, r in zip(baselines, results, strict=True)]
            print_row(
                label,
                detector.name,
                screening,
                f"{sum(bool(each.get_accused()) for each in counts)} of {len(counts)}",
                f"{flag_count} of {update_count} ({flag_count / update_count:.2%})",
                f"{mean(result.accuracy for result in results):.4f}",
                f"{max(losses):.3f}",
            )


def report_attack_runs(label: str, federations: Sequence[NumpyFederation]) -> None:
    """Print a row for each attack by one site, with totals over `federations`."""
    for attack in ATTACKS:
        totals = defaultdict(float)
        for federation in federations:
            site = federation.config.seed % len(federation.config.sample_counts)
            unscreened = run_unscreened(federation, {site: attack})
            screened = run_screened(federation, PeerDetector(), unscreened, {site: attack})
            totals["unscreened"] += unscreened.accuracy / len(federations)
            totals["screened"] += screened.accuracy / len(federations)
            for name, counts in unscreened.counts_by_detector.items():
                totals[f"{name} attacker"] += str(site) in counts.get_accused()
                totals[f"{name} honest"] += bool(counts.get_accused() - {str(site)})
        accusations = (
            f"{totals[f'{name} attacker']:.0f} / {totals[f'{name} honest']:.0f}"
            for name in ("flf.peer", "mad")
        )
        accuracies = (f"{totals[key]:.2f}" for key in ("unscreened", "screened"))
        print_row(label, attack, *accusations, *accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory with MNIST, for half of the seeds")
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--federations", type=int, default=100, help="for each honest row")
    parser.add_argument("--attacked", type=int, default=25, help="federations for each attack row")
    options = parser.parse_args()
    np.seterr(over="ignore", invalid="ignore")  # an unscreened attack can make training diverge
    datasets = load_datasets(options.data)
    seeds = range(options.first_seed, options.first_seed + options.federations)
    configs = [sample_config(seed, sorted(datasets)) for seed in seeds]

    def create_federations(configs):
        return [NumpyFederation(config, datasets[config.dataset]) for config in configs]

    print_row("Labels", "Detector", "Screening", "Accusing", "Flags", "Accuracy", "Largest loss")
    report_honest_runs("IID or Dirichlet", create_federations(configs))
    report_honest_runs("One outlier site", create_federations(map(add_outlier_site, configs)))
    print("\nFederations in which the attacker / an honest site is accused, and mean accuracy:")
    print_row("Labels", "Attack", "peer", "mad", "Unscreened", "Screened by peer")
    for label, alpha in (("IID", None), ("Dirichlet 0.5", 0.5)) if options.attacked else ():
        attacked = [replace(config, alpha=alpha) for config in configs[: options.attacked]]
        federations = create_federations(attacked)
        accuracy = mean(run_unscreened(federation).accuracy for federation in federations)
        print_row(label, "none", "", "", f"{accuracy:.2f}", "")
        report_attack_runs(label, federations)


if __name__ == "__main__":
    main()
