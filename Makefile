VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
# uv finds the interpreter that .python-version names, or downloads it. If uv is not on PATH, it is installed in .uv.
UV := $(if $(shell command -v uv),uv,.uv/bin/uv)

.PHONY: quickstart test test-slow test-all lint wheel generated install

quickstart: install
	$(BIN)/kerasrecipes run quickstart

test: install
	$(BIN)/pytest -q -n 2 -m "not slow"

# The other tests: several processes, a browser, and 2 GB of published weights.
test-slow: install
	$(BIN)/pytest -q -n 2 -m slow

# Both in one session, so that each worker imports the libraries and builds the shared fixtures once.
test-all: install
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Without the extras and away from the checkout, as a user has it.
wheel: | $(filter .uv/%,$(UV))
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(UV) venv --quiet "$$scratch/venv"; \
	$(UV) build --quiet --wheel --out-dir "$$scratch"; \
	$(UV) pip install --quiet --python "$$scratch/venv" "$$scratch"/kerasrecipes-*.whl; \
	cd "$$scratch"; \
	export KERASRECIPES_CACHE="$$scratch/cache"; \
	venv/bin/kerasrecipes run quickstart; \
	venv/bin/kerasrecipes export runs/quickstart --format litert

generated: install
	$(BIN)/python -m kerasrecipes.recipe.json_schema
	$(BIN)/python -m kerasrecipes.recipe.reference > docs/reference.md

install: $(VENV)/.installed

# --seed adds pip, for installing an extra later. Only an environment that this rule created is cleared.
$(VENV)/.installed: pyproject.toml .python-version | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --seed $(if $(wildcard $@),--clear,--allow-existing) $(VENV)
	$(UV) pip install --quiet --python $(VENV) --editable ".[$(EXTRAS)]"
	touch $@

# From the root directory, because pyenv's python3 fails beside a .python-version that it has not installed.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
