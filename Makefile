PYTHON ?= python3
BIN := .venv/bin
export INTEROP_DIR := $(CURDIR)/.interop

.PHONY: demo test lint programs interop bench

demo: .venv/.product
	$(BIN)/mcpledger demo

test: .venv/.development
	$(BIN)/pytest -q -n auto --ignore tests/interop -m 'not slow'

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do \
		$(BIN)/mypy -p mcpledger --platform $$platform --cache-dir .mypy_cache/$$platform || exit 1; \
	done
	$(BIN)/lint-imports

# Each script installs one outside program, unless it is there already.
programs:
	for script in tests/interop/install-*.sh; do bash $$script || exit 1; done

interop: .venv/.development programs
	$(BIN)/pytest -q -n auto --ignore tests/interop -m slow
	$(BIN)/pytest -q -n auto tests/interop

bench: .venv/.development programs
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -e '.[http,otel,postgres,search]' -r requirements-dev.txt
	touch $@ .venv/.product
