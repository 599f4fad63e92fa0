# Every target builds .venv first, so a fresh clone needs only make and Python 3.12 or later.
BIN := .venv/bin
READY := .venv/.ready
# `python3` itself may be older; under pyenv, .python-version selects an installed 3.12.
PYTHON ?= python3
# One thread each, because tests run two at a time.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: demo test lint docs notebooks bench install clean

demo: $(READY)
	$(BIN)/python -m models.demo

test: lint docs
	$(ONE_THREAD) $(BIN)/pytest -n 2 --dist loadfile --durations=15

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
