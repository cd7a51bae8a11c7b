#!/usr/bin/env bash
# Builds the wheel, and uses it with no extras in a new venv outside the checkout.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${1:-python3}" -m venv venv
export PATH="$work/venv/bin:$PATH"
unset PYTHONPATH
pip wheel --quiet --no-deps "$checkout"
pip install --quiet ./*.whl

python - <<'PYTHON'
from importlib.metadata import files
from importlib.util import find_spec

assert not any(map(find_spec, ("flwr", "ray", "torch"))), "the base install has an extra's package"
shipped = {str(path).split(".dist-info/")[-1] for path in files("fl-forensics")}
packages = ("flforensics", "flforensics_sim", "flforensics_conformance", "flforensics_flower")
wanted = {"licenses/LICENSE", "flforensics/spec/README.md", *(f"{p}/py.typed" for p in packages)}
assert wanted <= shipped, f"the wheel lacks {wanted - shipped}"
PYTHON

flf --help >/dev/null
flf sim run --out run >/dev/null
flf audit run --trust run/trust.pub --html report.html
flf conformance run
for command in "demo --out demo" "experiment mnist --out mnist"; do
  said=$(flf $command 2>&1) && exit 1
  grep "pip install" <<<"$said"
done
