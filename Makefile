PYTHON ?= python3
VENV ?= .venv
# Any later torch works too. This one is tested, and an exact version lets pip take a CPU build
# that is at hand over a newer CUDA build of several GB.
TORCH ?= torch==2.13.0

.PHONY: demo test test-all lint docs tutorials oldest

demo: $(VENV)/.installed
	$(VENV)/bin/python tutorials/solar_day.py

# The allocator keeps freed memory, as mapping it again for each large tensor is slow.
test test-all: export MALLOC_TRIM_THRESHOLD_=1000000000
test test-all: export MALLOC_MMAP_THRESHOLD_=32000000
test: CHOSEN = -m "not slow"
test test-all: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n 2 --dist worksteal $(CHOSEN)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.docs
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs

tutorials: $(VENV)/.docs
	PATH="$(abspath $(VENV))/bin:$$PATH" PYTHONWARNINGS=ignore jupyter execute --inplace tutorials/*.ipynb

# Needs uv. The oldest torch on PyPI is a download of several GB.
oldest:
	uv venv --clear --python 3.11 .venv-oldest
	uv pip install --python .venv-oldest --resolution lowest-direct --editable .
	uv pip install --python .venv-oldest h5netcdf h5py pytest pytest-xdist
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest -n 2

$(VENV)/.docs: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[docs]"
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet "$(TORCH)"
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
