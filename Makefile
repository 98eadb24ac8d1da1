# Each target sets up what it needs. CONTRIBUTING.md describes them.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
WERROR ?= OFF
CUDA ?= AUTO
QEMU_ALL ?= OFF
FILTER ?= *_amx*:*_avx512*:*_avxvnni*
CLANG ?= clang++
CLANG_CXX ?= clang++-16
TORCH ?= torch
FUZZ ?= -seed=1 -runs=50000
OLDEST_TESTS ?= $(patsubst %,tests/python/test_%.py,compare hub load_into_meta lora_diffusers models_gguf \
  saving_diffusers saving_folders saving_transformers fusion fusion_generate fusion_multimodal \
  fusion_diffusion fusion_encoders fusion_seq2seq sentence_transformers)

bin := $(abspath $(VENV))/bin
stamps := $(VENV)/stamps
package := $(BUILD)/python/installed-with
pip := $(bin)/python -m pip --disable-pip-version-check
cpp_files := $(shell find examples include python src tests -name '*.[ch]pp' -o -name '*.cu')
# Folders too, since deleting a file changes only its folder.
package_files := pyproject.toml CMakeLists.txt \
  $(shell find cmake include python src -name __pycache__ -prune -o -print)

export PATH := $(bin):$(PATH)
# One name for the compiler lets the package and the C++ tests share cached objects.
export CXX
# Tests may skip the CUDA module only if it was optional.
export PACKMUL_CUDA := $(CUDA)
export CMAKE_EXPORT_COMPILE_COMMANDS := ON
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CMAKE_CXX_COMPILER_LAUNCHER)

configure = $(bin)/cmake -S . -G Ninja --log-level=NOTICE -DPACKMUL_TESTS=ON -DPACKMUL_WERROR=$(WERROR)
cores := $(shell getconf _NPROCESSORS_ONLN)
ctest = $(bin)/ctest --parallel $(cores) --output-on-failure --no-tests=error --test-dir
pytest = OMP_NUM_THREADS=1 $(bin)/pytest -n auto --maxprocesses 4 --dist loadfile
install_alone = $(pip) install --quiet --no-compile --no-deps --only-binary :all:
install_writers = $(install_alone) --python-version 3.11 --target $(VENV)/checkpoint-writers
mingw_headers = $(wildcard $(addprefix /usr/lib/gcc/x86_64-w64-mingw32/*-posix/include/, \
  c++ c++/x86_64-w64-mingw32))
tidy = xargs -n 1 -P $(cores) $(bin)/clang-tidy --quiet -p

.PHONY: help demo bench test test-cpp test-sanitized test-python test-devices test-fuzz
.PHONY: test-arm test-old-x86 test-emulated test-clang test-windows gpu-check lint format
.PHONY: campaign dist test-package test-wheel test-oldest
# Steps share the virtual environment, and each build is parallel in itself.
.NOTPARALLEL:

help:
	@echo 'make demo [MODEL=name-or-folder] [FORMAT=name]   pack a language model and run it'
	@echo 'make test                                        C++, sanitized C++, Python, device and fuzz tests'
	@echo 'make test-oldest [OLDEST_TESTS=...]              with the oldest transformers, diffusers and the like'
	@echo 'make test-fuzz [FUZZ=-max_total_time=600]        fuzz the GGUF reader'
	@echo 'make bench [ARGS=...]                            speed beside PyTorch and ggml'
	@echo 'make lint, make format                           check or format the code'
	@echo 'make test-emulated [FILTER=...]                  AMX, AVX-512 and AVX-VNNI on any x86-64'
	@echo 'make test-arm, make test-old-x86                 the C++ tests under qemu'
	@echo 'make test-clang, make test-windows               the C++ tests with Clang, and with MinGW and Wine'
	@echo 'make campaign                                    time every cell, and redraw the docs'
	@echo 'make dist, make test-package                     build an sdist and a wheel; try installing them'
	@echo 'make test-wheel [TORCH=torch==2.11.*]            the Python tests on that wheel'
	@echo 'make gpu-check [STAGES=...] [RESULTS=folder]     build, test and time on this GPU, offline'

demo: $(package)-models
	$(bin)/packmul run $(if $(MODEL),"$(MODEL:~/%=$(HOME)/%)") $(if $(FORMAT),--format "$(FORMAT)") $(ARGS)

bench: $(package)-models $(stamps)/ggml
	$(bin)/packmul bench $(ARGS)

campaign: $(package)-test $(stamps)/ggml
	$(bin)/python benchmarks/campaign.py measure $(BUILD)/campaign.json $(ARGS)
	scripts/install-ggml $(bin)/python "$(CXX)" $(VENV)/ggml-avx2
	PACKMUL_BACKEND=avx2 PYTHONPATH=$(VENV)/ggml-avx2 \
	  $(bin)/python benchmarks/campaign.py measure $(BUILD)/avx2.json --ggml-only $(ARGS)
	$(bin)/python benchmarks/campaign.py draw $(BUILD)/campaign.json --avx2 $(BUILD)/avx2.json

dist: $(stamps)/build-tools
	$(pip) install --quiet build
	rm -rf dist
	SKBUILD_BUILD_DIR=build/python SKBUILD_CMAKE_DEFINE=PACKMUL_CUDA=$(CUDA) $(bin)/python -m build

test-package:
	SKBUILD_CMAKE_DEFINE=PACKMUL_CUDA=$(CUDA) scripts/check-package $(PYTHON) dist $(ARGS)

test-wheel: $(stamps)/ggml $(stamps)/oracles $(stamps)/checkpoint-writers
	rm -f $(package)-* && $(pip) uninstall --quiet --yes packmul
	$(pip) install --quiet --no-compile "$$(echo dist/*.whl)[test]" '$(TORCH)'
	$(pytest) -k 'not cuda' $(ARGS)

test: if_possible = --if-possible
test: test-cpp test-sanitized test-python test-devices test-fuzz

test-cpp: $(stamps)/build-tools
	$(configure) -B $(BUILD)/release -DPACKMUL_STATIC_TESTS=OFF
	$(bin)/cmake --build $(BUILD)/release
	$(ctest) $(BUILD)/release

test-sanitized: $(stamps)/build-tools
	$(configure) -B $(BUILD)/sanitized -DPACKMUL_SANITIZE=ON -DCMAKE_BUILD_TYPE=Release
	$(bin)/cmake --build $(BUILD)/sanitized
	$(ctest) $(BUILD)/sanitized

test-python: $(package)-test $(stamps)/ggml $(stamps)/oracles $(stamps)/checkpoint-writers
	$(pytest) $(ARGS)

test-oldest: $(package)-test $(stamps)/ggml $(stamps)/oracles
	OMP_NUM_THREADS=1 scripts/check-oldest $(bin)/python $(VENV)/oldest \
	  -n auto --maxprocesses 4 --dist loadfile $(OLDEST_TESTS) $(ARGS)

test-devices: $(package)-test
	PACKMUL_BACKEND=torch $(pytest) tests/python/devices $(ARGS)
	PACKMUL_TEST_DEVICE=standin $(pytest) tests/python/devices $(ARGS)

test-fuzz: $(stamps)/build-tools
	tests/fuzz/run $(if_possible) "$(CLANG)" $(BUILD)/fuzz $(FUZZ)

test-arm: $(stamps)/build-tools
	$(configure) -B $(BUILD)/arm --toolchain cmake/aarch64-linux-gnu.cmake \
	  -DPACKMUL_STATIC_TESTS=ON -DPACKMUL_QEMU_ALL=$(QEMU_ALL)
	$(bin)/cmake --build $(BUILD)/arm
	$(ctest) $(BUILD)/arm -C qemu -R '^qemu_|_symbols$$'

test-old-x86: $(stamps)/build-tools
	$(configure) -B $(BUILD)/release -DPACKMUL_QEMU_ALL=$(QEMU_ALL)
	$(bin)/cmake --build $(BUILD)/release
	$(ctest) $(BUILD)/release -C qemu -R '^qemu_'

test-clang: $(stamps)/build-tools
	$(configure) -B $(BUILD)/clang -DCMAKE_CXX_COMPILER=$(CLANG_CXX) -DPACKMUL_WERROR=ON
	$(bin)/cmake --build $(BUILD)/clang
	$(ctest) $(BUILD)/clang

test-windows: export WINEPREFIX := $(abspath $(BUILD))/wine
test-windows: export WINEDEBUG := -all
test-windows: export LC_ALL := C.UTF-8
test-windows: $(stamps)/build-tools
	$(configure) -B $(BUILD)/windows --toolchain cmake/x86_64-w64-mingw32.cmake \
	  -DPACKMUL_STATIC_TESTS=ON -DPACKMUL_WERROR=ON
	$(bin)/cmake --build $(BUILD)/windows
	wineboot --init
	$(ctest) $(BUILD)/windows -E '_symbols$$|installed'

# With the Python that has the GPU's PyTorch, and not with a new environment.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(BUILD)/gpu $(STAGES) $(if $(RESULTS),--results "$(RESULTS)")

test-emulated: $(stamps)/build-tools
	$(configure) -B $(BUILD)/release -DPACKMUL_STATIC_TESTS=ON
	$(bin)/cmake --build $(BUILD)/release
	EMULATE_TIMEOUT=$${EMULATE_TIMEOUT:-43200} \
	  tests/emulate-x86 $(BUILD)/release/tests/cpp/packmul_tests --gtest_filter='$(FILTER)'

lint: $(stamps)/linters $(package)-test
	@echo clang-format; $(bin)/clang-format --dry-run -Werror $(cpp_files)
	$(bin)/ruff format --check
	$(bin)/ruff check
	MYPYPATH=$(BUILD)/python/python/types $(bin)/mypy
	$(configure) -B $(BUILD)/release
	find src tests examples -name '*.cpp' ! -name windows.cpp | $(tidy) $(BUILD)/release
	echo src/runtime/system/windows.cpp | $(tidy) $(BUILD)/release \
	  --extra-arg=--target=x86_64-w64-mingw32 $(addprefix --extra-arg=-isystem,$(mingw_headers))
	printf '%s\n' $(BUILD)/release/emulated/*.cpp | $(tidy) $(BUILD)/release --config-file=.clang-tidy
	find python -name '*.cpp' | $(tidy) $(BUILD)/python

format: $(stamps)/linters
	@echo clang-format; $(bin)/clang-format -i $(cpp_files)
	$(bin)/ruff check --select I --fix
	$(bin)/ruff format

$(stamps)/build-tools:
	@scripts/check-prerequisites "$(PYTHON)" "$(CXX)"
	$(PYTHON) -m venv $(VENV)
	$(pip) install --quiet 'pip>=23.1' cmake ninja scikit-build-core nanobind
	@mkdir -p $(stamps) && touch $@

$(stamps)/linters: scripts/linters.txt $(stamps)/build-tools
	$(pip) install --quiet --requirement $<
	@touch $@

$(stamps)/ggml: scripts/install-ggml $(stamps)/build-tools
	$< $(bin)/python "$(CXX)"
	@touch $@

$(stamps)/oracles: scripts/oracles.txt $(stamps)/build-tools
	$(install_alone) --requirement $<
	@touch $@

# Apart from the other packages, since peft and transformers act on finding them.
# Of the last two the tests use only the Python. This platform has a wheel of each, and a small one.
$(stamps)/checkpoint-writers: scripts/checkpoint-writers.txt $(stamps)/build-tools
	rm -rf $(VENV)/checkpoint-writers
	$(install_writers) --requirement $<
	$(install_writers) --platform manylinux2014_x86_64 --upgrade auto-gptq==0.7.1 comfy-kitchen==0.2.40
	@touch $@

# The package with one extra. Building in place keeps a rebuild to what changed.
$(package)-%: $(package_files) $(stamps)/build-tools
	@echo 'Building and installing packmul. The first time, with PyTorch, takes some minutes.'
	$(pip) install --quiet --no-compile --no-build-isolation --check-build-dependencies \
	  --config-settings=build-dir=$(BUILD)/python \
	  --config-settings=cmake.define.PACKMUL_CUDA=$(CUDA) \
	  --config-settings=cmake.define.PACKMUL_EMULATED_CUDA=$(if $(filter test,$*),ON,OFF) \
	  --config-settings=cmake.define.PACKMUL_WERROR=$(WERROR) '.[$*]'
	@rm -f $(package)-* && touch $@
