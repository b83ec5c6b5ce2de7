# Needs only Python 3.11+ and make. Pass recipe overrides as: make quickstart ARGS="seed=1"
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: quickstart test lint floors extras setup bench-setup

quickstart: .venv/.core
	REDINK_COMMAND='make quickstart ARGS="{}"' REDINK_ARGS='$(ARGS)' $(BIN)/redink train quickstart $(ARGS)

# Compiled first, or with PYTHONDONTWRITEBYTECODE each process that a test starts would do it again.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests again, with each direct dependency at the lowest version that pyproject.toml allows. It downloads
# them all, unless some are to stay as installed: make floors KEEP="torch ray" ARGS=tests/verifiers
# pytest's plugins are off, since it would look for those of the versions that are hidden.
floors: .venv/.dev
	$(BIN)/python .ci/floors.py .venv/floors $(KEEP)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/.venv/floors $(BIN)/pytest $(ARGS)

# Whether each extra, and all together, can be installed from today's releases. It only resolves them.
extras: .venv/.dev
	$(BIN)/python -m pip install --quiet uv
	for extra in bitsandbytes deepspeed gymnasium mcp openenv ray tensorboard vllm wandb dev bench; do \
		$(BIN)/uv pip compile --quiet pyproject.toml --extra $$extra >/dev/null || exit; \
	done
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras >/dev/null

setup: .venv/.dev

bench-setup: .venv/.bench

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "redink needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@ .venv/.core
