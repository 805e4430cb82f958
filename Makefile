# The preferred Python if it runs, or else the latest. A version manager may list one that does not.
PYTHONS := python$(shell cat .python-version) python3.15
PYTHON ?= $(firstword $(foreach name,$(PYTHONS),$(shell $(name) -c '' 2>/dev/null && echo $(name))) python3)
BIN := .venv/bin
READY := .venv/.ready
UV := $(BIN)/uv --system-certs

# The tests start many processes, and none should have to compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint gpu containers install pins

demo: $(READY)
	$(BIN)/mocodad demo $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-quick:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy --num-workers 2

# On a machine with a GPU: its tests and its figures. The first line fails if it cannot be used.
gpu: $(READY)
	$(BIN)/python -m benchmarks.samplers --device cuda
	$(BIN)/python -m benchmarks.training --device cuda
	$(BIN)/mocodad bench --device cuda
	$(BIN)/mocodad bench --device cuda --sampler diffusion
	$(BIN)/pytest tests/model/sampling tests/model/measures tests/model/scoring tests/model/variants

containers: $(READY)
	$(BIN)/python -m scripts.containers

install: $(READY)

# Moves every pin to its latest release. CUDA's packages are left to whichever torch is installed.
pins: $(READY)
	$(UV) pip compile --quiet --universal --no-annotate --no-header --extra dev pyproject.toml \
		| grep -Ev '^(cuda-|nvidia-|triton=)' | cut -d ' ' -f 1 > .venv/pins.txt
	test -s .venv/pins.txt && mv .venv/pins.txt constraints.txt

$(READY): pyproject.toml constraints.txt .python-version
	@$(PYTHON) scripts/check_platform.py
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(UV) pip install --python .venv --constraint constraints.txt --editable '.[dev]'
	touch $@
