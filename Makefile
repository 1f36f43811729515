PYTHON ?= python3.14
BIN := .venv/bin
NVIDIA_DEVICE := $(wildcard /dev/nvidiactl /dev/dxg)

.PHONY: install serve test lint bench pins

install: .venv/installed

# --clear replaces an environment that another Python version made.
$(BIN)/python3.14:
	$(if $(filter 3.14.%,$(shell $(PYTHON) --version 2>/dev/null)),,$(error convserve needs \
		Python 3.14: run `uv python install 3.14`, or get it from python.org and set PYTHON to it))
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml | $(BIN)/python3.14
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/serving-installed

# The CPU container's packages: a CPU worker never loads torch or its 5 GB of CUDA libraries.
.venv/serving-installed: pyproject.toml | $(BIN)/python3.14
	$(BIN)/pip install --no-deps --requirement deploy/requirements-cpu.txt --editable .
	touch $@

serve: $(if $(NVIDIA_DEVICE),.venv/installed,.venv/serving-installed)
	$(BIN)/convserve serve

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs wrk, two cores, and the data that docs/figures.md describes.
DATA ?= data
bench: install build/peers/installed
	$(BIN)/python -m benchmarks.compare $(DATA) $(if $(BASELINE),--baseline $(BASELINE))

# The peers get packages of their own, and see .venv behind them for the same torch and weights.
build/peers/installed: benchmarks/peers/requirements.txt
	$(BIN)/python -m venv --clear build/peers
	build/peers/bin/pip install -r $<
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$(build/peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	touch $@

pins: install
	$(BIN)/python deploy/pin.py
