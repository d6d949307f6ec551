# Every target sets up what it needs in $(VENV). PYTHON must be 3.11 to 3.13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install -q
CSRC := $(wildcard csrc/*/*.cpp csrc/*/*.h)

# Off a TPU, libtpu would otherwise query a cloud metadata server.
export TPU_SKIP_MDS_QUERY := 1
export PJRT_DEVICE ?= MULTICPU
# torch_xla links to libpython, which pyenv and uv keep outside the loader's path.
LIBPYTHON := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))")
export LD_LIBRARY_PATH := $(LIBPYTHON)$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))

.PHONY: demo test test-quick test-ci test-slow test-tpu-compiler test-versions
.PHONY: lint format soak bench profile tpu-costs upstream docs

demo: $(VENV)/.examples
	$(BIN)/python examples/evaluate.py $(FILE)

# Not every package index serves libtpu. Without it, the tests that need it are reported as skipped.
test: $(VENV)/.dev $(VENV)/.for-tests
	-$(MAKE) $(VENV)/.libtpu
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-quick: $(VENV)/.dev $(VENV)/.for-tests
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "quick and not slow" $(ARGS)

test-ci: $(VENV)/.dev $(VENV)/.for-tests
	$(BIN)/python -m pytest -n 2 --dist loadfile -m ci $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/.for-tests $(VENV)/.torchtitan
	-$(MAKE) $(VENV)/.libtpu
	$(BIN)/python -m pytest -m slow $(ARGS)

test-tpu-compiler: $(VENV)/.dev $(VENV)/.libtpu
	$(BIN)/python -m pytest -m tpu_compiler $(ARGS)

test-versions:
	test/versions.sh $(ARGS)

soak: $(VENV)/.dev
	PYTHONPATH=test $(BIN)/python benchmarks/soak.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/xlax bench --targets --out build/bench
	$(BIN)/xlax bench --out build/bench

profile: $(VENV)/.dev
	$(BIN)/python benchmarks/call_profile.py

tpu-costs: $(VENV)/.dev $(VENV)/.libtpu
	$(BIN)/python benchmarks/tpu_costs.py

upstream: $(VENV)/.dev
	$(BIN)/python upstream/build.py build/upstream

docs: $(VENV)/.dev
	$(BIN)/python docs/list_patches.py > docs/patches.md

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(CSRC)
	CXXFLAGS=-Werror $(BIN)/python setup.py -q build_ext -t build/lint -b build/lint

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

$(VENV)/.package: pyproject.toml setup.py CMakeLists.txt $(CSRC)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.9.0 -e ".[cpu]"
	touch $@

$(VENV)/.examples: $(VENV)/.package examples/requirements.txt
	$(INSTALL) -r examples/requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.examples requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	touch $@

$(VENV)/.libtpu: | $(VENV)/.package
	$(BIN)/python -m pip install -q libtpu==0.0.21
	touch $@

# Kept off the import path: the oldest supported releases, and libraries that only some tests use.
$(VENV)/.for-tests: | $(VENV)/.package
	rm -rf $(VENV)/for-tests
	$(INSTALL) --no-deps --target $(VENV)/for-tests/accelerate accelerate==1.10.1
	$(INSTALL) --no-deps --target $(VENV)/for-tests/torchdata torchdata==0.11.0
	$(INSTALL) --no-deps --target $(VENV)/for-tests/transformers \
		transformers==4.57.6 huggingface-hub==0.36.0 tokenizers==0.22.1 datasets==4.1.1
	$(INSTALL) --no-deps --target $(VENV)/for-tests/lm_eval \
		lm_eval==0.4.13 more-itertools==11.2.1 sacrebleu==2.6.0 colorama==0.4.6 lxml==6.2.1 \
		portalocker==4.5.0 tabulate==0.10.0 pytablewriter==1.2.1 chardet==6.0.0.post1 \
		dataproperty==1.1.1 mbstrdecoder==1.1.5 pathvalidate==3.3.1 tabledata==1.3.5 \
		tcolorpy==0.1.7 typepy==1.3.5 pytz==2026.6
	$(INSTALL) --no-deps --target $(VENV)/for-tests/sentence_transformers \
		sentence-transformers==6.3.0 scikit-learn==1.9.1 joblib==1.6.0 narwhals==2.31.0 \
		threadpoolctl==3.8.0 cloudpickle==3.1.3
	touch $@

# torchtitan for a slow test, with what it imports beyond the other test requirements.
$(VENV)/.torchtitan: $(VENV)/.for-tests
	$(INSTALL) --no-deps --upgrade --target $(VENV)/for-tests/torchtitan \
		torchtitan==0.2.0 tyro==1.0.17 docstring-parser==0.18.0 typeguard==4.7.0 \
		tensorboard==2.22.0 absl-py==2.5.1 protobuf==7.37.1
	touch $@
