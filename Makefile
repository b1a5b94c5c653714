# Each target sets up what it needs in $(VENV). With `VENV=`, it uses the environment that is
# already active, and installs nothing.
PYTHON ?= python3
VENV ?= .venv
# The tested version. On Linux, PyPI's build of it has CUDA.
TORCH ?= torch==2.13.0
CONFIG ?= sweep.yaml
PUBLISH ?= main second-recipe wider reproduction record

ifeq ($(VENV),)
PY := $(PYTHON)
POSX := $(PYTHON) -m posx
LINT_IMPORTS := lint-imports
else
PY := $(VENV)/bin/python
POSX := $(VENV)/bin/posx
LINT_IMPORTS := $(VENV)/bin/lint-imports
INSTALLED := $(VENV)/.installed
INSTALLED_DEV := $(VENV)/.installed-dev
endif

.PHONY: install demo sweep report test test-slurm lint bench publish

install: $(INSTALLED)

demo: $(INSTALLED)
	$(POSX) sweep --config demo.yaml --out results/demo $(ARGS)

sweep: $(INSTALLED)
	$(POSX) sweep --config "$(CONFIG)" $(ARGS)

report: $(INSTALLED)
	$(POSX) report $(ARGS)

test: $(INSTALLED_DEV)
	$(PY) -m pytest -n 2 --dist worksteal -m "not slurm" $(ARGS)

test-slurm: $(INSTALLED_DEV)
	$(PY) -m pytest -m slurm $(ARGS)

lint: $(INSTALLED_DEV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(LINT_IMPORTS) --no-cache

bench: $(INSTALLED_DEV)
	$(PY) -m tests.benchmarks $(ARGS)

publish: $(addprefix publish-,$(PUBLISH))
	$(PY) -m tests.published

# The runs share one folder, so that a run which two tables show is trained once. A run that
# diverges makes the sweep exit 1, and is published as such.
publish-%: SWEEP = configs/$(subst main,sweep,$*).yaml
publish-%: $(INSTALLED)
	$(POSX) sweep --config $(SWEEP) --out results/publishing --tables-only || test $$? = 1
	rm -rf results/published/$*
	$(POSX) report results/publishing --config $(SWEEP) --out results/published/$* \
		$(if $(filter main,$*),--baseline rope) >/dev/null
	cd results/published/$* && rm report.html results.json summary.json figures/index.txt

$(VENV)/.installed: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PY) -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
