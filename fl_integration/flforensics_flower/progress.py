"""Following a training process from the terminal."""

from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from flforensics.errors import ForensicsError
from flforensics_flower.isolation import FAILURE, PROGRESS, isolated


def follow(
    module: str, *arguments: Path, rounds: int, measure: str, log: Path, console: Console
) -> dict[int, float]:
    """Run a training module to its end. Returns the accuracy that it reported for each round."""
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    accuracies, why = {}, ""
    with (
        log.open("ab") as stream,
        isolated(module, *(str(path.resolve()) for path in arguments), log=stream) as process,
        Progress(*columns, console=console, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("starting Flower", total=rounds)
        for line in process.stdout or ():
            if line.startswith(FAILURE):
                why = f": {line.removeprefix(FAILURE).strip()}"
                break
            if line.startswith(PROGRESS) and (done := int(line.split()[1])):
                accuracies[done] = float(line.split()[2])
                status = f"round {done:>2} of {rounds}: {measure} {accuracies[done]:.1%}"
                progress.update(task, completed=done, description=status)
                if not console.is_terminal:
                    console.print(status)
        if why or process.wait() != 0:
            raise ForensicsError(f"training failed{why}; see {log}")
    return accuracies
