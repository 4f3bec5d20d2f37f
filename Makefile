# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
TORCH ?= torch>=2.10
VENV ?= .venv
PEERS ?= .venv-peers
BUILD_TOOLS = "setuptools>=77" "cmake>=3.25" ninja "pybind11>=2.12"
SOURCES = $(shell find csrc -type f) setup.py pyproject.toml
NATIVE = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

# In place, and in a build folder that lasts, so that a second build is incremental.
install = PATH="$(abspath $(1))/bin:$$PATH" SHARDEMB_BUILD_DIR=$(1)/build \
	$(1)/bin/pip install --no-build-isolation -e ".[$(2)]"

.PHONY: demo test lint format sanitize bench bench-quick install-check gpu-check clean

demo: $(VENV)/installed
	$(VENV)/bin/torchrun --standalone --nproc-per-node 2 examples/dlrm.py --compare

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/installed
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE)

sanitize: $(VENV)/installed
	$(VENV)/bin/python tools/sanitize.py $(ARGS)

bench: $(PEERS)/installed
	$(PEERS)/bin/python benchmarks/run.py $(ARGS)

bench-quick: $(VENV)/installed
	$(VENV)/bin/python benchmarks/run.py --quick $(ARGS)

install-check: $(VENV)/installed
	$(VENV)/bin/python tools/check_install.py

# Offline, with the torch that $(PYTHON) already has.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

clean:
	rm -rf $(VENV) $(PEERS) build dist *.egg-info shardemb/*.so

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install "$(TORCH)" $(BUILD_TOOLS)
	touch $@

$(VENV)/installed: $(VENV)/ready $(SOURCES)
	$(call install,$(VENV),test$(comma)lint)
	touch $@

# FBGEMM is built for one torch, and TorchRec would otherwise replace its CPU wheel.
FBGEMM ?= $(if $(shell command -v nvidia-smi),fbgemm-gpu,fbgemm-gpu-cpu)==1.9.0
$(PEERS)/ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install torch==2.14.1 $(BUILD_TOOLS) $(FBGEMM) \
		tensordict torchmetrics==1.0.3 pyre-extensions tqdm iopath
	$(PEERS)/bin/pip install --no-deps torchrec==1.9.2
	touch $@

$(PEERS)/installed: $(PEERS)/ready $(SOURCES)
	$(call install,$(PEERS),examples$(comma)plot)
	touch $@

comma := ,
