"""The `flf bundle` commands."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from flforensics.errors import InputError
from flforensics.report.text import printable
from flforensics_flower.bundles import approval
from flforensics_flower.bundles.bundle import read_bundle
from flforensics_flower.bundles.hub import Hub

app = typer.Typer(
    name="bundle",
    add_completion=False,
    no_args_is_help=True,
    help="Choose which Flower app bundles may run beside a client's key.",
)
Fab = Annotated[Path, typer.Argument(help="A .fab file from `flwr build`.")]


@app.command()
def check(fab: Fab) -> None:
    """List a bundle's files. Refuse it if it holds a private key, or more than source and text."""
    bundle = read_bundle(fab)
    print(f"{bundle.spec} sha256:{bundle.digest.hex()}")
    for name, size in bundle.sizes.items():
        print(printable(f"{size:>9}  {name}"))


@app.command()
def approve(
    fab: Fab,
    trusted: Annotated[Path, typer.Option(help="Your SuperNode's --trusted-entities file.")],
    out: Annotated[Path, typer.Option(help="Gets the approval, for the server's operator.")],
) -> None:
    """As a client's operator, let your SuperNode run a bundle that you have reviewed."""
    bundle = read_bundle(fab)
    if out.exists() or out.resolve() == trusted.resolve():
        raise InputError(f"{out} is in use; give --out a new file")
    approved = approval.approve(bundle)
    unended = trusted.exists() and trusted.read_bytes()[-1:] not in (b"", b"\n")
    with trusted.open("a") as lines, out.open("x") as stream:
        lines.write("\n" * unended + approved.trusted_line())
        stream.write(approved.dumps())
    print(f"Approved {bundle.spec} sha256:{bundle.digest.hex()}")
    print(printable(f"Send {out} to the server, and start your SuperNode anew to read {trusted}."))


@app.command()
def serve(
    fab: Fab,
    approvals: Annotated[list[Path], typer.Argument(help="One from each client's operator.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1.")] = 8001,
) -> None:
    """As the server's operator, hand a bundle and its approvals to your SuperLink."""
    bundle = read_bundle(fab)
    approved = [approval.read_approval(path, bundle) for path in approvals]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Hub(bundle, approved, port) as hub, suppress(KeyboardInterrupt):
        print(f"ready with {bundle.spec} at FLWR_SUPERGRID_API_URL={hub.url}", flush=True)
        hub.serve_forever()
