PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
# The default draft model shares its vocabulary with the other SmolLM2 models only.
SMALL_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DRAFT_MODEL ?= $(if $(filter HuggingFaceTB/SmolLM2-%,$(filter-out $(SMALL_MODEL),$(MODEL))),$(SMALL_MODEL))
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it briefly.
export MODEL DRAFT_MODEL GSM8K GSM8K_TRAIN PROMPTS LLAMA_SERVER LLAMA_CPP DEEPSPEC
override PROMPT := $(value PROMPT)
export PROMPT

BIN := .venv/bin
BENCHMARK := $(BIN)/python -m benchmarks
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# pip does this for a wheel. Where Python may write no bytecode, each process would compile anew.
COMPILE := $(BIN)/python -m compileall -q draftmesh gateway *_svc kernels
BUILD_INPUTS := .venv/modules pyproject.toml constraints.txt kernels/CMakeLists.txt $(wildcard kernels/csrc/*)
PROTOC := $(BIN)/python -m grpc_tools.protoc -I protos protos/draftmesh/v1/*.proto \
	--plugin=$(BIN)/protoc-gen-mypy --plugin=$(BIN)/protoc-gen-mypy_grpc
generate_stubs = $(PROTOC) --python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

.PHONY: demo install test test-long test-install test-sanitizers test-cuda test-cuda-build gpu-check \
	test-adapters test-agents test-deepspec test-dflash test-embeddings test-heads test-families test-images test-nodes test-speculators test-gguf test-arm test-clang test-emulated \
	models bench bench-embeddings accuracy accuracy-heads chaos isolation lint stubs check-stubs always

demo: .venv/installed
	@$(BIN)/draftmesh generate --model "$$MODEL" \
		$(if $(DRAFT_MODEL),--drafter "model:$$DRAFT_MODEL" --drafter suffix --drafter recycle) \
		--temperature 0 --max-tokens 256 -- "$$PROMPT"

install: .venv/installed

LONG_TESTS := tests/tools/test_start.py tests/mesh/test_dashboard_page.py \
	tests/model/test_small_floats.py tests/model/test_mtp.py tests/model/test_shares.py tests/mesh/test_options.py \
	tests/verifier/test_images.py tests/mesh/test_gateways.py tests/mesh/test_pooling.py \
	tests/verifier/test_heads.py tests/simulation tests/faults/test_failover.py tests/verifier/test_ranks.py \
	tests/tools/test_train.py tests/chart/test_pods.py tests/runtime/test_traces.py tests/mesh/test_handoff.py \
	tests/verifier/test_families.py tests/faults/test_unlike_verifiers.py \
	tests/faults/test_changes.py tests/mesh/test_rollouts.py

# The tests start hundreds of processes, which must not each compile the source.
test: .venv/installed-dev
	$(COMPILE)
	$(BIN)/pytest -m "not slow" --numprocesses=2 --dist=loadfile $(addprefix --ignore=,$(LONG_TESTS))

test-long: .venv/installed-dev
	$(BIN)/pytest -m "not slow" --numprocesses=2 --dist=loadfile $(LONG_TESTS)

# Builds a wheel and a git URL's package, and runs each outside the checkout.
test-install: .venv/installed-dev
	$(BIN)/pytest tests/test_install.py

# Needs GCC. The environment has its own kernels, and .venv's other packages.
test-sanitizers: .venv/installed-dev
	$(PYTHON) -m venv --clear build/sanitized
	build/sanitized/bin/pip install --quiet --no-deps . \
		--config-settings cmake.define.SANITIZE=ON --config-settings install.strip=false
	echo "$$PWD"/.venv/lib/python*/site-packages > "$$(echo build/sanitized/lib/python*/site-packages)/others.pth"
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 build/sanitized/bin/python -m pytest --capture=sys tests/kernels

# Verifiers that span hosts, in network namespaces and as the chart renders them. Needs no root.
test-nodes: .venv/installed-dev
	$(BIN)/pytest -m slow tests/faults/test_nodes.py tests/chart/test_pods.py

# The CUDA back end on a simulated GPU. transformers imports Triton before any conftest can set it up.
SIMULATED := CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 build/cuda/bin/python -m pytest tests/cuda --disable-warnings
test-cuda: build/cuda/installed
	$(SIMULATED) -m "not gpu and not slow" --numprocesses=2 --dist=worksteal

# Needs nvcc. FlashInfer's builds are kept; USED_KERNELS_ONLY=1 leaves out what we never launch.
CUDA_HOME ?= /usr/local/cuda
test-cuda-build: build/cuda/installed
	$(SIMULATED) -m "slow and not gpu" -k "not test_build"
	CUDA_HOME=$(CUDA_HOME) FLASHINFER_WORKSPACE_BASE="$$PWD/build/flashinfer" $(SIMULATED) -k test_build

# LoRA adapters on two ranks, with the disk tier, and from the Hub.
test-adapters: .venv/installed-dev
	$(BIN)/pytest -m slow -k adapter tests/mesh/test_adapters.py tests/tools/test_hub.py

# Codex and opencode from npm, with only loopback. Needs npm, ip and user namespaces, but no root.
test-agents: .venv/installed-dev
	npm install --no-audit --no-fund --prefix build/agents @openai/codex@0.177.4 opencode-ai@1.19.5
	PATH="$$PWD/build/agents/node_modules/.bin:$$PATH" unshare --user --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/pytest tests/mesh/test_coding_agents.py'

# A trained DFlash head with chunks, hand-offs, preemption and two ranks.
test-dflash: .venv/installed-dev
	$(BIN)/pytest tests/verifier/test_dflash.py

# DFlash 2, DSpark, an assistant, EAGLE-3 and GLM's MTP layer with chunks, hand-offs and two ranks.
test-heads: .venv/installed-dev
	$(BIN)/pytest tests/verifier/test_heads.py
	$(BIN)/pytest tests/tools/test_hub.py tests/drafting/test_auto.py -k a_head

# The families with windows or recurrent layers, in meshes of real processes.
test-families: .venv/installed-dev
	$(BIN)/pytest -m slow tests/mesh/test_hybrids.py

test-images: .venv/installed-dev
	$(BIN)/pytest -m slow tests/mesh/test_images_promise.py tests/mesh/test_smolvlm.py
	$(BIN)/pytest -m slow -k image tests/tools/test_hub.py

# Heads against their authors' packages, whose requirements would replace torch and transformers.
test-speculators: .venv/installed-dev
	$(PIP) --upgrade --no-deps --target build/speculators \
		speculators==0.9.0 dflash==0.1.0 loguru pydantic-settings python-dotenv
	PYTHONPATH=build/speculators $(BIN)/pytest tests/model/test_speculators.py

# Embedding models and rerankers against sentence-transformers. It stays out of .venv, since
# transformers behaves otherwise beside scikit-learn.
build/sentence-transformers: .venv/installed-dev
	$(PIP) --upgrade --no-deps --target $@ sentence-transformers==6.3.0 \
		scikit-learn scipy joblib cloudpickle narwhals threadpoolctl

test-embeddings: build/sentence-transformers
	PYTHONPATH=$< $(BIN)/pytest tests/model/test_sentence_transformers.py

bench-embeddings: build/sentence-transformers
	PYTHONPATH=$< $(BENCHMARK) embeddings $(ARGS)

# DEEPSPEC names a checkout of DeepSeek's DeepSpec, which is the oracle for its heads.
test-deepspec: .venv/installed-dev
	PYTHONPATH="$${DEEPSPEC:?give DEEPSPEC=FOLDER}" $(BIN)/pytest tests/model/test_deepspec.py

# LLAMA_CPP names a checkout of llama.cpp, whose converter and vocabularies are the oracle.
test-gguf: .venv/installed-dev
	@: "$${LLAMA_CPP:?give LLAMA_CPP=FOLDER}"
	$(PIP) sentencepiece
	$(BIN)/pytest tests/model/test_gguf_converter.py tests/model/test_gguf_converter_heads.py tests/model/test_mmproj.py
	$(BIN)/pytest -m slow tests/model/test_pooling_gguf.py

# The recorded digests on other builds of the kernels. Each needs Debian's cmake and ninja-build.
DIGEST_TESTS := tests/kernels/test_back_ends.py tests/model/test_arithmetic.py
build/%/python: .venv/installed-dev always
	$(PIP) nanobind
	tests/kernels/other_build.sh $*

# Needs Debian's clang.
test-clang: build/clang/python
	$< -m pytest $(DIGEST_TESTS)

# AVX-VNNI, AVX-512 and AMX on a processor with AVX2. Needs Debian's clang and libsimde-dev.
test-emulated: build/emulated/python
	$< -m pytest $(DIGEST_TESTS)
	$< -m pytest tests/kernels/test_threads.py -k bundle
	$< -m pytest tests/faults/test_unlike_verifiers.py -k back_end

# Needs Debian's g++-aarch64-linux-gnu and qemu-user, and micromamba for Arm's Python.
test-arm: build/arm/python
	$< -m pytest --confcutdir=tests/kernels tests/kernels/test_back_ends.py
	$(BIN)/pytest tests/kernels/test_arm.py

# Four published models against transformers and the promise. Needs 16 GB of memory.
models: .venv/installed-dev
	$(BIN)/pytest --capture=no tests/mesh/test_real_models.py
	$(BENCHMARK) experts

# GPU_PYTHON names the Python of an environment to use as it is, with nothing downloaded.
# STAGES names some of its stages.
gpu-check:
	$(if $(filter GPU,$(shell nvidia-smi -L 2>&1 || true)),,$(error nvidia-smi finds no NVIDIA GPU, or no driver))
	$(if $(GPU_PYTHON),,@$(MAKE) --no-print-directory build/cuda/installed)
	@$(or $(GPU_PYTHON),build/cuda/bin/python) benchmarks/gpu_check.py $(STAGES)

lint: .venv/installed-dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PROMPTS names Spec-Bench's questions. LLAMA_SERVER names llama.cpp's server, if it is not on PATH.
bench: .venv/installed-dev
	$(BENCHMARK) peers "$${PROMPTS:?give PROMPTS=FILE}" $(ARGS)

# GSM8K and GSM8K_TRAIN name the data set's test and training problems, as JSON Lines.
accuracy: accuracy-heads
	$(BENCHMARK) accuracy "$$GSM8K"

accuracy-heads: .venv/installed-dev
	@: "$${GSM8K:?give GSM8K=FILE}" "$${GSM8K_TRAIN:?give GSM8K_TRAIN=FILE}"
	for kind in mtp eagle3; do [ -e build/heads/$$kind/config.json ] || \
		$(BIN)/draftmesh train-head $(SMALL_MODEL) --prompts "$$GSM8K_TRAIN" --count 1200 \
		--kind $$kind --answers build/heads/answers \
		--out build/heads/$$kind || exit; done
	$(BENCHMARK) accuracy "$$GSM8K" --model $(SMALL_MODEL) --draft-tokens 3 \
		--head mtp:build/heads/mtp --head eagle3:build/heads/eagle3

chaos: .venv/installed-dev
	$(BENCHMARK) chaos $(ARGS)

isolation: .venv/installed-dev
	$(BENCHMARK) isolation $(ARGS)

stubs: .venv/installed-dev
	$(call generate_stubs,.)
	$(BIN)/python helm/flags.py > helm/files/flags.yaml

check-stubs: .venv/installed-dev
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate_stubs,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/draftmesh/v1 draftmesh/v1
	$(BIN)/python helm/flags.py | diff - helm/files/flags.yaml

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# An editable install remembers where each module is, so it is redone when one moves.
.venv/modules: always | $(BIN)/pip
	@find draftmesh gateway *_svc kernels -name '*.py' | sort > $@.new
	@cmp -s $@.new $@ || cp $@.new $@

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(PIP) --editable .
	$(COMPILE)
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(PIP) --editable ".[dev]"
	$(COMPILE)
	touch $@ .venv/installed

# The cuda extra, over .venv's packages, so that .venv and its torch stay as they are.
build/cuda/installed: .venv/installed-dev
	$(BIN)/python -m venv build/cuda
	echo "import site; site.addsitedir('$$(echo "$$PWD"/.venv/lib/python*/site-packages)')" \
		> "$$(echo build/cuda/lib/python*/site-packages)/others.pth"
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]\
		["optional-dependencies"]["cuda"], sep="\n")' < pyproject.toml > build/cuda/extra.txt
	build/cuda/bin/pip install --quiet --no-compile --constraint constraints.txt \
		--requirement build/cuda/extra.txt "triton>=3.6,<3.8"
	touch $@
