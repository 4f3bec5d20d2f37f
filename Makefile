# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
PEERS ?= .venv-peers
COMPAT ?= .venv-compat
NEWEST ?= .venv-newest
GPU_PYTHON ?= $(PYTHON)
WORKERS ?= 2
BUILD_TOOLS = "setuptools>=77" "cmake>=3.25" ninja "pybind11>=2.12"
SOURCES = $(shell find csrc -type f) setup.py pyproject.toml
NATIVE = $(shell find benchmarks csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# Each architecture adds about 45 CPU-seconds to a build. The tests read the code for A100 and H100.
LOCAL_GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*')
TORCH_CUDA_ARCH_LIST ?= $(sort 8.0 9.0 $(LOCAL_GPUS))
# Without cached bytecode, each of the tests' many processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Most modules of torch and the trainers are never imported, and compiling them all takes minutes.
INSTALL = pip install --no-compile

# In place, and in a build folder that lasts, so that a second build is incremental.
install = PATH="$(abspath $(1))/bin:$$PATH" SHARDEMB_BUILD_DIR=$(1)/build \
	TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)" $(1)/bin/$(INSTALL) --no-build-isolation -e ".[$(2)]"

.PHONY: demo test test-slow test-shared test-long compat lint format sanitize bench bench-quick \
	install-check gpu-check gpu-bundle gpu-rehearsal clean

demo: $(VENV)/installed
	$(VENV)/bin/torchrun --standalone --nproc-per-node 2 examples/dlrm.py --compare

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n $(WORKERS) --dist loadfile -m "not (slow or larger)" $(ARGS)

test-slow: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n $(WORKERS) --dist loadfile -m "slow or larger" $(ARGS)

test-shared: $(VENV)/installed
	SHARDEMB_TRANSPORT="shared memory" SHARDEMB_TEST_BACKENDS=cpu \
		$(VENV)/bin/python -m pytest -n $(WORKERS) --dist loadfile -m "ranks and not slow" $(ARGS)

test-long: $(VENV)/installed
	SHARDEMB_TEST_LONG=1 $(VENV)/bin/python -m pytest tests/stateful $(ARGS)

compat: $(COMPAT)/ready $(VENV)/installed
	$(COMPAT)/bin/python -m pytest tests/compat $(ARGS)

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

install-check: $(VENV)/installed $(NEWEST)/ready
	$(VENV)/bin/python tools/check_install.py $(ARGS) $(abspath $(NEWEST))/bin/python

# Offline, with the torch that $(PYTHON) already has.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

# $(GPU_PYTHON) is of the GPU machine's version. Its environment borrows the torch of $(VENV).
gpu-bundle: $(VENV)/ready
	$(GPU_PYTHON) -m venv --clear build/gpu-python
	build/gpu-python/bin/$(INSTALL) -q $(BUILD_TOOLS)
	SHARDEMB_CUDA=1 SHARDEMB_BUILD_DIR=build/gpu-wheel-$(notdir $(GPU_PYTHON)) \
		TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)" \
		$(VENV)/bin/python tools/gpu_bundle.py build/gpu-python/bin/python

gpu-rehearsal: $(VENV)/installed
	$(VENV)/bin/python tools/gpu_check.py --rehearse $(ARGS)

clean:
	rm -rf $(VENV) $(PEERS) $(COMPAT) $(NEWEST) build dist gpu-bundle *.egg-info shardemb/*.so

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/$(INSTALL) "$(TORCH)" $(BUILD_TOOLS)
	touch $@

$(VENV)/installed: $(VENV)/ready $(SOURCES)
	$(call install,$(VENV),test$(comma)lint)
	touch $@

# A later torch may move one of the private names that shardemb uses.
$(NEWEST)/ready:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/$(INSTALL) torch==2.14.1 numpy tqdm xxhash safetensors
	touch $@

# It sees the packages of $(VENV), behind its own, and so needs no second torch or build.
packages = $$($(1)/bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
$(COMPAT)/ready: $(wildcard tests/compat/*.txt) | $(VENV)/installed
	$(PYTHON) -m venv $(COMPAT)
	echo "import site; site.addsitedir('$(call packages,$(VENV))')" > "$(call packages,$(COMPAT))/base.pth"
	$(COMPAT)/bin/$(INSTALL) -r tests/compat/requirements.txt
	$(COMPAT)/bin/$(INSTALL) --no-deps -r tests/compat/requirements-alone.txt
	touch $@

# FBGEMM is built for one torch, and TorchRec would otherwise replace its CPU wheel.
FBGEMM ?= $(if $(shell command -v nvidia-smi),fbgemm-gpu,fbgemm-gpu-cpu)==1.9.0
$(PEERS)/ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/$(INSTALL) torch==2.14.1 $(BUILD_TOOLS) $(FBGEMM) \
		tensordict torchmetrics==1.0.3 pyre-extensions tqdm iopath
	$(PEERS)/bin/$(INSTALL) --no-deps torchrec==1.9.2
	touch $@

$(PEERS)/installed: $(PEERS)/ready $(SOURCES)
	$(call install,$(PEERS),examples$(comma)plot)
	touch $@

comma := ,
