PYTHON ?= python3.11
CONFIG ?= config.yaml
BIN := .venv/bin
UV := $(BIN)/uv

.PHONY: install serve test test-extended lint replay load lock

install: .venv/installed

.venv/installed: pyproject.toml requirements/installer.txt requirements/cpu.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/installer.txt
	$(UV) pip install --no-config --python $(BIN)/python --compile-bytecode --no-deps \
		--require-hashes -r requirements/cpu.txt
	$(UV) pip install --no-config --python $(BIN)/python --no-deps --no-build-isolation -e .
	touch $@

serve: install
	@exec $(BIN)/paceline run $(CONFIG)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest

test-extended: install
	$(BIN)/pytest -m extended

replay: install
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.overhead

load: install
	$(BIN)/python -m benchmarks.proxies
	$(BIN)/python -m benchmarks.tracing
	$(BIN)/python -m benchmarks.soak

lock:
	$(UV) pip compile --quiet --no-header --no-annotate --generate-hashes --python-version 3.11 \
		--python-platform x86_64-manylinux_2_34 --extra cpu --group dev pyproject.toml \
		-o requirements/cpu.txt
