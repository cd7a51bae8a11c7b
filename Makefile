PYTHON ?= python3
BIN := .venv/bin

YARDSTICK ?= $(wildcard ../shared/bin/yardstick.py)
DATA ?= $(wildcard ../shared/data)

.PHONY: base-install bench cwt demo lint oldest-flower test test-oldest-flower vectors venv

demo: venv
	rm -rf build/demo
	$(BIN)/flf demo --out build/demo

test: venv cwt
	$(BIN)/pytest -n 2 --dist worksteal

test-oldest-flower: oldest-flower
	build/flower-oldest/bin/pytest reference/tests/test_rfc3161.py \
		$(addprefix fl_integration/tests/test_flower_,equivalence.py transparency.py privacy.py)

bench: venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/bench.py $(YARDSTICK:%=--yardstick %) $(DATA:%=--data %) $(BENCH)

base-install:
	scripts/base_install.sh $(PYTHON)

vectors: venv
	$(BIN)/python -m flforensics_conformance.generate
	$(BIN)/python -m flforensics_conformance.generate.example > spec/example.md
	$(BIN)/python conformance/tests/test_reference.py

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

venv: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[experiments,dev]'
	touch $@

# The oldest supported Flower, with the older cryptography that it requires. `.venv` has the newest.
oldest-flower: build/flower-oldest/installed

build/flower-oldest/installed: pyproject.toml
	$(PYTHON) -m venv build/flower-oldest
	build/flower-oldest/bin/pip install --quiet -e '.[flower]' flwr==1.32.0 hypothesis pytest
	touch $@

# An independent COSE library. It needs an older cbor2 than ours, so it has a venv of its own.
cwt: build/cwt/installed

build/cwt/installed:
	$(PYTHON) -m venv build/cwt
	build/cwt/bin/pip install --quiet 'cwt>=3.3,<4'
	touch $@
