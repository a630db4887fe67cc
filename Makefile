# Every target first makes .venv. To use another environment as it is: make test PYTHON=python3
PYTHON = .venv/bin/python
INSTALLED = $(if $(filter .venv/%,$(PYTHON)),.venv/installed)

# The tests start hundreds of Python processes, and each would compile all its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench bench-gpu install demo docs error-rates lint real-bugs scorecard test test-gpu test-install test-long test-nightly test-servers test-unit trials

install: $(INSTALLED)

.venv/installed: setup.cfg setup.py constraints.txt requirements/*.txt repro/engine/kernels/cpu/*.[ch]
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Finding the planted crash is success here, and `repro` says so with status 1.
demo: install
	$(PYTHON) -m repro soak --defect late-accept-wait --duration 90s; test $$? -eq 1

docs: install
	$(PYTHON) docs/reference/generate.py

lint: install
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))lint-imports

test-unit: install
	$(PYTHON) -m pytest -n 2 tests/unit $(ARGS)

test: install
	$(PYTHON) -m pytest -n 3 --dist worksteal $(ARGS)

test-long: install
	$(PYTHON) -m pytest -n 4 --dist worksteal -m 'long and not nightly and not gpu' $(ARGS)

test-nightly: install
	$(PYTHON) -m pytest -n 2 -m 'nightly and not gpu' $(ARGS)

# New environments get the newest dependencies that the project allows, which .venv may hold back.
test-install: install
	$(PYTHON) -m pytest -n 2 -m 'install and not nightly' tests/release/test_packaging.py $(ARGS)

# ALLOW_GPU_FAULT=1 adds the test that raises a real Xid 31.
test-gpu: install
	$(PYTHON) -m pytest -m gpu $(ARGS)

test-servers: install
	$(PYTHON) -m pytest -n 2 -m 'servers and not nightly' $(ARGS)

scorecard: install
	$(PYTHON) -m repro selftest --seeds 5 --control-seeds 2 $(ARGS)

real-bugs: install
	$(PYTHON) -m benchmarks.real_bugs $(ARGS)

# A missed target fails the run, but not before all have been measured.
bench: install
	status=0; for part in 'serving cpu' latency overhead endurance kills; do \
		$(PYTHON) -m benchmarks.$$part || status=1; done; exit $$status

bench-gpu: install
	$(if $(INSTALLED),$(PYTHON) -m pip install --quiet -c constraints.txt -e '.[bench]')
	status=0; for part in kernels 'serving cuda' 'detection race' engine_endurance; do \
		$(PYTHON) -m benchmarks.$$part || status=1; done; exit $$status

error-rates: install
	$(PYTHON) -m benchmarks.error_rates
	$(PYTHON) -m tests.support.noise_rates

trials: install
	$(PYTHON) -m benchmarks.checkpoint
	$(PYTHON) -m benchmarks.detection
