PYTHON ?= python3
VENV ?= .venv
# Any later torch works too. This one is tested, and an exact version lets pip take a CPU build
# that is at hand over a newer CUDA build of several GB.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/python tutorials/solar_day.py

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet "$(TORCH)"
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
