"""The runs behind docs/detection-results.md: a row of a CSV file for each, then its tables."""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean
from typing import Any

from flforensics_flower.experiment.analysis import DETECTORS
from flforensics_sim.scores import read_truth

DATA_SETS = ("mnist", "fashion-mnist")
# By seed: two label flippers, then the backdoor client.
ATTACKERS = {
    1: "3,5,8",
    2: "0,11,17",
    3: "19,7,2",
    4: "12,4,14",
    5: "9,16,6",
    6: "18,10,13",
    7: "1,15,4",
    10: "2,14,9",
    11: "7,0,16",
    12: "15,6,10",
    15: "8,12,18",
    16: "16,5,3",
}
KINDS = {
    "paper": (range(1, 6), ()),
    "clean": (range(1, 6), ()),
    "lying": ((6, 7), ("evasion.lying=true",)),
    "stealth": ((15, 16), ("evasion.stealth=true",)),
    "intermittent": ((10, 11), ("evasion.activity=0.5",)),
    "skewed": ((12,), ("alpha=0.1",)),
    "traceback": (range(22, 27), ("aggregation=fedavg", "clients=10", "rounds=6")),
}
HIGHER_IS_WORSE = ("far", "asr")
EVIDENCE = ("verdict", "scope", "lcr", "hcir_local", "hcir_external", "bcs", "eas")
SCORES = ("f1", "aa", "far", "fqi")
Row = dict[str, Any]


def runs() -> Iterator[tuple[str, list[str]]]:
    for kind, (seeds, changes) in KINDS.items():
        for seed in seeds:
            for data in DATA_SETS:
                lone = str((7 * seed + len(data)) % 10)
                attackers = {"clean": "none", "traceback": lone}.get(kind) or ATTACKERS[seed]
                options = [word for change in changes for word in ("--set", change)]
                arguments = [data, "--seed", str(seed), "--attackers", attackers, *options]
                yield f"{data}-{kind}-{seed}", arguments
    yield "cifar100-paper-0", ["cifar100"]


def flf(*arguments: object, **options: Any) -> Any:
    command = [sys.executable, "-m", "flforensics", *map(str, arguments)]
    return subprocess.run(command, check=True, **options).stdout


def rank(folder: Path) -> int:
    """The backdoor client's, in a traceback."""
    private_directory = Path(f"{folder}.private")
    files = ("--trust", private_directory / "trust.pub", "--inputs", folder / "triggered.npz")
    found = json.loads(
        flf("traceback", private_directory, *files, "--json", stdout=subprocess.PIPE)
    )
    [attacker] = read_truth(folder)
    return [each["client"] for each in found["clients"]].index(attacker) + 1


def measured(folder: Path, arguments: Sequence[str]) -> Row:
    result = json.loads((folder / "result.json").read_text())
    detectors = result["detectors"].items()
    return {
        "run": folder.name,
        "arguments": " ".join(arguments),
        **{key: result[key] for key in ("device", *EVIDENCE)},
        **{key: round(result[key], 5) for key in ("accuracy", "asr", "fp", "fn")},
        "traceback_rank": rank(folder) if "traceback" in folder.name else "",
        **{f"{name}_{key}": round(each[key], 5) for name, each in detectors for key in SCORES},
    }


def cell(rows: Sequence[Row], key: str) -> str:
    """The mean, and in brackets the worst."""
    values = [float(row[key]) for row in rows]
    form = "{:.2%}" if key in ("accuracy", "asr") else "{:.3f}"
    worst = max(values) if key.endswith(HIGHER_IS_WORSE) else min(values)
    return form.format(mean(values)) + f" ({form.format(worst)})" * (len(values) > 1)


def report(rows: dict[str, Row], data: str) -> None:
    kinds = {
        kind: [r for n, r in rows.items() if n.startswith(f"{data}-{kind}-")] for kind in KINDS
    }
    keys = [*(f"probe_{key}" for key in SCORES), "accuracy", "asr", "mad_f1", "mad_aa", "mad_far"]
    print(f"\n{data}", "runs", *keys, sep=" | ")
    for kind, found in kinds.items():
        if found:
            print(kind, len(found), *(cell(found, key) for key in keys), sep=" | ")
    for name in DETECTORS if kinds["paper"] else ():
        print(name, *(cell(kinds["paper"], f"{name}_{key}") for key in SCORES), sep=" | ")
    for attacked in kinds["paper"]:
        if clean := rows.get(attacked["run"].replace("paper", "clean")):
            excess = float(attacked["asr"]) - float(clean["asr"])
            print(f"{attacked['run']}: ASR {excess:+.2%} against the clean run")
    print("Traceback ranks:", *(row["traceback_rank"] for row in kinds["traceback"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the CSV file; runs in it are not repeated")
    parser.add_argument("--out", type=Path, default=Path("build/paper"))
    parser.add_argument("--data", type=Path, help="as for flf experiment")
    parser.add_argument("--only", default="*", help="train only these, as in 'mnist-paper-*'")
    given, rows = parser.parse_args(), {}
    if given.table.exists():
        rows = {row["run"]: row for row in csv.DictReader(given.table.read_text().splitlines())}
    for name, arguments in runs():
        folder, data = given.out / name, ["--data", given.data] if given.data else []
        if name not in rows and fnmatch(name, given.only):
            flf("experiment", *arguments, *data, "--out", folder)
        if name not in rows and (folder / "result.json").exists():
            rows[name] = measured(folder, arguments)
            with (draft := given.table.with_suffix(".partial")).open("w", newline="") as stream:
                writer = csv.DictWriter(stream, rows[name], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows[each] for each in sorted(rows))
            draft.replace(given.table)
    for data in (*DATA_SETS, "cifar100"):
        report(rows, data)
    print(f"\n{len(rows)} runs:", {key: {str(r[key]) for r in rows.values()} for key in EVIDENCE})


if __name__ == "__main__":
    main()
