# Each target sets up what it needs in $(VENV). With `VENV=`, it uses the environment that is
# already active, and installs nothing.
PYTHON ?= python3
VENV ?= .venv
# The tested version, in a build that suits this machine's GPUs. To pick the build yourself, name
# its index, such as https://download.pytorch.org/whl/cpu.
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
CONFIG ?= sweep.yaml
PUBLISH ?= $(notdir $(wildcard results/published/*))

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

.PHONY: install demo sweep report test test-quick test-pretrained test-slurm test-gpu lint bench publish FORCE

install: $(INSTALLED)

demo: $(INSTALLED)
	$(POSX) sweep --config demo.yaml --out results/demo $(ARGS)

sweep: $(INSTALLED)
	$(POSX) sweep --config "$(CONFIG)" $(ARGS)

report: $(INSTALLED)
	$(POSX) report $(ARGS)

# Waiting threads that spin would take the other process's core.
PYTEST_ON_TWO := OMP_WAIT_POLICY=PASSIVE $(PY) -m pytest -n 2 --dist worksteal

test: $(INSTALLED_DEV)
	$(PYTEST_ON_TWO) -m "not slurm and not network" $(ARGS)

test-quick: $(INSTALLED_DEV)
	$(PYTEST_ON_TWO) -m "not slow and not slurm and not network" $(ARGS)

test-pretrained: $(INSTALLED_DEV)
	$(PY) -m pytest -m network $(ARGS)

test-slurm: $(INSTALLED_DEV)
	$(PY) -m pytest -m slurm $(ARGS)

test-gpu: $(INSTALLED)
	$(PY) -m scripts.check_gpu $(ARGS)

lint: $(INSTALLED_DEV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(LINT_IMPORTS) --no-cache

bench: $(INSTALLED_DEV)
	$(PY) -m benchmarks $(ARGS)

publish: $(addprefix publish-,$(PUBLISH))

# The runs share one folder, so that a run which two tables show is trained once. A run that
# diverges makes the sweep exit 1, and is published as such.
publish-%: $(INSTALLED)
	$(POSX) sweep --config $(firstword $(wildcard configs/published/$*.yaml configs/$*.yaml)) \
		--out results/publishing --tables-only || test $$? = 1
	$(PY) -m scripts.publish $* results/publishing

# Checked every time, and touched only when TORCH or the build that suits the machine has changed.
$(VENV)/.torch: FORCE
	@test -x $(PY) || $(PYTHON) -m venv $(VENV)
	@$(PY) scripts/install_torch.py $(PY) $@ "$(TORCH)" "$(TORCH_INDEX)"

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(PY) -m pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PY) -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
