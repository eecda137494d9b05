# Each target installs what it needs in $(VENV). ARGS goes to the program that it runs.
PYTHON ?= python3
VENV ?= .venv
PINS ?= torch==2.13.0
ARGS ?=
RANKS ?= 2

BIN := $(VENV)/bin
ON_RANKS := -m torch.distributed.run --standalone --nproc-per-node $(RANKS)
TORCHRUN := $(BIN)/python $(ON_RANKS)
# verl needs an older transformers than the rest, and torchtitan a newer torch, so each has an environment of its own.
VERL := $(VENV)-verl
TITAN := $(VENV)-torchtitan
# That environment has torchtitan 0.4. This folder, on PYTHONPATH, puts 0.3 in its place.
TITAN_0_3 := $(abspath $(TITAN))/torchtitan-0.3
installed = $(VENV)/installed-$(1)

.PHONY: demo distil draft sft grpo sampling megatron verl torchtitan test test-models test-megatron test-verl test-torchtitan lint lint-publishing bench bench-sweep chart bench-steps bench-start bench-reads bench-training bench-overlap bench-megatron build

demo: $(call installed,demo)
	$(BIN)/python examples/quickstart.py $(ARGS)

distil draft sft grpo sampling: $(call installed,demo)
	$(BIN)/python examples/$@.py $(ARGS)

# The three Megatron targets need Python 3.12.
megatron: $(call installed,test-megatron)
	$(TORCHRUN) examples/megatron_gpt.py $(ARGS)

test-megatron: $(call installed,test-megatron)
	$(BIN)/python -m pytest --no-skips tests/trainers/test_megatron*.py $(ARGS)

bench-megatron: $(call installed,test-megatron)
	$(TORCHRUN) benchmarks/tensor_parallel.py $(ARGS)

# The two verl targets need Python 3.12.
verl: $(VERL)/installed
	$(VERL)/bin/python examples/verl_actor.py $(ARGS)

test-verl: $(VERL)/installed
	$(VERL)/bin/python -m pytest --no-skips tests/trainers/test_verl*.py $(ARGS)

# The torchtitan targets need Python 3.11 or later.
.PHONY: torchtitan-0.4 torchtitan-0.3 test-torchtitan-0.4 test-torchtitan-0.3
torchtitan: torchtitan-0.4 torchtitan-0.3
test-torchtitan: test-torchtitan-0.4 test-torchtitan-0.3

torchtitan-0.4 torchtitan-0.3: $(TITAN)/installed
	$(TITAN)/bin/python $(ON_RANKS) examples/torchtitan_llama.py $(ARGS)

test-torchtitan-0.4 test-torchtitan-0.3: $(TITAN)/installed
	$(TITAN)/bin/python -m pytest --no-skips tests/trainers/test_torchtitan*.py $(ARGS)

torchtitan-0.3 test-torchtitan-0.3: private export PYTHONPATH := $(TITAN_0_3)$(if $(PYTHONPATH),:$(PYTHONPATH))

test: $(call installed,test) $(addprefix $(VENV)/trl-,0.24.0 1.14.1 1.16.0)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Each framework pins its own libraries, so each gets an environment. Axolotl, OpenRLHF and SkyRL need Python 3.12.
FRAMEWORKS := llamafactory swift axolotl lm_eval litgpt openrlhf skyrl
.PHONY: test-frameworks $(FRAMEWORKS:%=test-%)
test-frameworks: $(FRAMEWORKS:%=test-%)

$(FRAMEWORKS:%=test-%): test-%: $(VENV)-%/installed
	$(VENV)-$*/bin/python -m pytest --no-skips tests/frameworks/test_$*.py $(ARGS)

test-models: $(call installed,test)
	$(BIN)/python tools/sweep_models.py $(ARGS)

lint: $(call installed,lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# These two programs are not from pip.
lint-publishing:
	actionlint .github/workflows/*.yml
	nix-instantiate --store dummy:// --parse flake.nix > /dev/null

bench: $(call installed,bench) $(VENV)/peers
	PYTHONPATH=$(VENV)/peers $(BIN)/python benchmarks/race.py $(ARGS)

bench-sweep: $(call installed,bench)
	$(BIN)/python benchmarks/sweep.py $(ARGS)

bench-overlap: $(call installed,bench)
	$(BIN)/python benchmarks/overlap.py $(ARGS)

chart: $(call installed,bench)
	$(BIN)/python benchmarks/chart.py benchmarks/figures/race.json docs/chart.svg
	$(BIN)/python benchmarks/chart.py benchmarks/figures/steps.json docs/steps.svg

bench-steps: $(call installed,bench)
	$(BIN)/python benchmarks/steps.py $(ARGS)

bench-start: $(call installed,bench)
	$(BIN)/python benchmarks/start.py $(ARGS)

bench-reads: $(call installed,bench)
	$(BIN)/python benchmarks/reads.py $(ARGS)

bench-training: $(call installed,bench)
	$(BIN)/python benchmarks/training.py $(ARGS)

# A snapshot holds the variants that kernel-builder would write.
build: $(call installed,hub)
	rm -rf $(VENV)/snapshot $(addprefix build/torch-,cpu cuda rocm xpu)
	$(BIN)/python -m loss_head_adapters snapshot $(VENV)/snapshot > /dev/null
	mkdir -p build
	mv $(VENV)/snapshot/build/* build
	rm -r $(VENV)/snapshot

$(BIN)/python $(VERL)/bin/python $(TITAN)/bin/python $(FRAMEWORKS:%=$(VENV)-%/bin/python):
	$(PYTHON) -m venv $(@:/bin/python=)

# verl depends on more than its engines need, so the extra lists what they do.
$(VERL)/installed: pyproject.toml | $(VERL)/bin/python
	$(VERL)/bin/python -m pip install --quiet $(PINS) --editable '.[test-verl]'
	$(VERL)/bin/python -m pip install --quiet --no-deps verl==0.9.1
	touch $@

$(TITAN)/installed: pyproject.toml | $(TITAN)/bin/python
	$(TITAN)/bin/python -m pip install --quiet --editable '.[test-torchtitan]'
	$(TITAN)/bin/python -m pip install --quiet --no-deps --upgrade --target $(TITAN_0_3) \
	  torchtitan==0.3.0 spmd_types==0.2.3 torchdata tyro docstring-parser typeguard
	touch $@

# These depend on packages that need a GPU, so their requirement files list the rest. flash-attn's are its Python files.
without_dependencies_axolotl := axolotl==0.21.0
without_dependencies_openrlhf := openrlhf==0.11.2 flash-attn==2.8.3
without_dependencies_skyrl := skyrl==0.5.0 flash-attn==2.8.3

$(FRAMEWORKS:%=$(VENV)-%/installed): $(VENV)-%/installed: tests/frameworks/requirements/%.txt | $(VENV)-%/bin/python
	$(@D)/bin/python -m pip install --quiet $(PINS) --editable . pytest setuptools --requirement $<
	$(if $(without_dependencies_$*),FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
	  $(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation $(without_dependencies_$*))
	touch $@

# Releases whose trainers the tests run under the patches.
$(VENV)/trl-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ trl==$*

# These peers depend on whole training stacks, of which the race needs nothing.
$(VENV)/peers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --target $@ \
	  unsloth-zoo==2026.12.13 verl==0.9.1 fla-core==0.6.2 einops

$(call installed,%): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) --editable '.[$*]'
	touch $@
