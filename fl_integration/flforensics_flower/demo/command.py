"""The `flf demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from flforensics_flower.isolation import require_extra, unwind_on_signals

app = typer.Typer(add_completion=False)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Gets honest/ and tampered/.")] = Path("flf-demo"),
) -> None:
    """Train a model under Flower, then audit honest and tampered evidence."""
    require_extra("the demo")
    from flforensics_flower.demo.show import show

    unwind_on_signals()
    show(out)
