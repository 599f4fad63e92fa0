# Every target builds .venv first, so a fresh clone needs only make and Python 3.12 or later.
BIN := .venv/bin
READY := .venv/.ready
UV := $(CURDIR)/.bootstrap/bin/uv
# `python3` itself may be older; under pyenv, .python-version selects an installed 3.12.
PYTHON ?= python3
# One thread each, because tests run two at a time.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo quick test long wheel lint docs notebooks bench install clean

demo: $(READY)
	$(BIN)/python -m models.demo

quick: lint
	$(PYTEST) --quick -m "not long" -rfE

test: lint docs
	$(PYTEST) -m "not long" --durations=15

long: $(READY)
	$(PYTEST) -m long

wheel: wheel-highest wheel-lowest-direct

# Outside the checkout and without constraints.txt. The extras come second, since they narrow the
# versions. Bounds count as direct only when uv reads them from pyproject.toml.
wheel-%: $(READY)
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; cd "$$folder"; \
	"$(UV)" venv --quiet --python "$(CURDIR)/$(BIN)/python"; \
	"$(UV)" build --quiet --wheel --python "$$folder/.venv" --out-dir . "$(CURDIR)"; \
	for extras in data sklearn,bambi,dask,jax; do \
		"$(UV)" pip install --quiet --python .venv --resolution $* *.whl \
			--requirements "$(CURDIR)/pyproject.toml" --extra $$extras; \
		.venv/bin/python -I "$(CURDIR)/tests/installed.py" $$extras; \
	done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry bayesdrop

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

notebooks: $(READY)
	$(BIN)/python -m notebooks.execute

bench: $(READY)
	$(BIN)/python -m benchmarks

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .bootstrap
	.bootstrap/bin/pip install --quiet uv
	.bootstrap/bin/uv venv --quiet --allow-existing --python '>=3.12' .venv
	.bootstrap/bin/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt \
		--compile-bytecode --editable '.[all]' --group dev
	touch $@

clean:
	rm -rf .bootstrap .venv output site
