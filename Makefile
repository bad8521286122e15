# Every target sets up what it needs in $(VENV). Only Python and a C compiler come from the system.
PYTHON ?= python3
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check

# What an editable install copies or compiles. Folders are listed too, so that a deletion counts.
BUILT_FROM := pyproject.toml $(shell find launch release slurm -name __pycache__ -prune -o -print 2>/dev/null)

SHELL_SCRIPTS = $(shell find $(wildcard .ci benchmarks examples launch release slurm tests) -type f \
	-exec awk '/^.!.*[\/ ](ba)?sh( |$$)/ { print FILENAME } { nextfile }' {} +)

CUPTI_HEADERS := $(addprefix build/cupti/,11.8 12.9 13.5)

.PHONY: demo install wheel test unit lint
# Two pips must not write to one environment at once.
.NOTPARALLEL:

demo: export PATH := $(BIN):$(PATH)
demo: $(VENV)/.demo-installed
	@mkdir -p build && rm -f build/demo.h5
	hpcenergy -o build/demo.h5 --work-unit CI mpiexec -n 2 python examples/euler.py --cells 256 --steps 700
	hpcenergy summarize build/demo.h5

install: $(VENV)/.demo-installed

# An sdist, and from it a wheel for any Linux with glibc 2.17 or later. auditwheel refuses one that needs more.
wheel: export PATH := $(BIN):$(PATH)
wheel: $(VENV)/.wheel-installed
	@$(need_compiler)
	rm -rf build/wheel dist/hpcenergy-*
	CC="$(CURDIR)/release/cc" python -m build --outdir build/wheel
	auditwheel repair --plat manylinux_2_17_$$(uname -m) --only-plat --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist/

# The tests already use every core, and NumPy's idle threads would spin.
test unit: export OPENBLAS_NUM_THREADS := 1

test: $(VENV)/.dev-installed $(VENV)/.peclet-installed $(CUPTI_HEADERS)
	@# The tests start hpcenergy thousands of times, also where Python is told to keep no bytecode.
	@"$(BIN)/python" -m compileall -q hpcenergy
	"$(BIN)/python" -m pytest -n 4 --dist worksteal --ignore=tests/integration/mpi
	"$(BIN)/mpiexec" -n 2 "$(BIN)/python" -m pytest -q -p no:cacheprovider --with-mpi tests/integration/mpi

# The tests of single parts, which need no Slurm, MPI or browser. Only `make test` runs those marked slow.
unit: export PYTHONDONTWRITEBYTECODE :=
unit: $(VENV)/.dev-installed
	"$(BIN)/python" -m pytest -q -n 3 --dist worksteal -m "not slow" tests/unit

lint: export PATH := $(BIN):$(PATH)
lint: $(VENV)/.dev-installed
	ruff check
	ruff format --check
	mypy
	lint-imports
	$(if $(shell command -v shellcheck),shellcheck $(SHELL_SCRIPTS),@echo "Skipped shellcheck: not installed.")
	@command -v cmake >/dev/null || $(INSTALL) cmake
	cmake -S launch -B build/lint -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS=-Werror
	cmake --build build/lint --parallel 4

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || \
		{ echo "hpcenergy needs Python 3.10 or later: install it, or name it with PYTHON=." >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || \
		{ echo "$(PYTHON) lacks the venv module: install it (python3-venv on Debian)." >&2; exit 1; }
	@$(need_compiler)
	$(PYTHON) -m venv "$(VENV)"

need_compiler = command -v $(firstword $(CC)) >/dev/null || \
	{ echo "hpcenergy needs a C compiler: install gcc, or name one with CC=." >&2; exit 1; }

# PyPI's mpich brings an mpiexec. It is no dependency of the package: a cluster must use its own MPI.
$(VENV)/.demo-installed: $(BUILT_FROM) | $(VENV)/bin/pip
	@$(need_compiler)
	$(INSTALL) --editable '.[mpi]' mpich
	@touch $@

$(VENV)/.dev-installed: $(BUILT_FROM) | $(VENV)/bin/pip
	@$(need_compiler)
	$(INSTALL) --editable '.[dev]' mpich
	@touch $@ $(VENV)/.demo-installed

# Zig is pinned, because its releases differ in which of a C compiler's options they take.
$(VENV)/.wheel-installed: | $(VENV)/bin/pip
	$(INSTALL) auditwheel build patchelf ziglang==0.17.1
	@touch $@

# A third-party Kokkos program. Pinned, because tests count its kernels.
$(VENV)/.peclet-installed: | $(VENV)/bin/pip
	$(INSTALL) --only-binary :all: peclet-flow==1.4.0 && touch $@ || \
		echo "No peclet-flow wheel could be installed, so its tests will be skipped."

# NVIDIA's headers, to which a test holds the hook's record layout. They stay out of the environment, where
# the versions would collide and the hook would find their libcupti.
build/cupti/11.8: WHEELS = nvidia-cuda-cupti-cu11==11.8.87 nvidia-cuda-runtime-cu11==11.8.89
build/cupti/12.9: WHEELS = nvidia-cuda-cupti-cu12==12.9.79 nvidia-cuda-runtime-cu12==12.9.79
build/cupti/13.5: WHEELS = nvidia-cuda-cupti==13.5.76 nvidia-cuda-runtime==13.5.76
$(CUPTI_HEADERS): | $(VENV)/bin/pip
	@rm -rf $@.part
	$(INSTALL) --only-binary :all: --no-deps --target $@.part $(WHEELS) && \
		rm -r $@.part/nvidia/*/lib && mv $@.part $@ || \
		echo "No wheel of CUPTI $(@F) could be installed, so its test will be skipped."
