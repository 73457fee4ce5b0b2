export ROUNDEL_TOOLS := $(shell e2e/tools folder)
export PATH := $(ROUNDEL_TOOLS)/venv/bin:$(PATH):$(ROUNDEL_TOOLS)/kubernetes/bin
export PYTHONPATH := $(CURDIR)/e2e

# The lab, unless CLUSTER names a kubeconfig. The current context is never used.
ON_CLUSTER := $(if $(CLUSTER),env KUBECONFIG=$(abspath $(CLUSTER)) ROUNDEL_CLUSTER=own,e2e/lab run)
CLUSTER_NEEDS := $(if $(CLUSTER),own-cluster-tools)
# One choice of crates is one choice of features, so these builds share their dependencies.
TESTED_CRATES := --locked --workspace --exclude roundel-python
PYTHON_TESTS := pytest --numprocesses 2 --dist worksteal worker-runtime/python/tests e2e/install e2e/gpu e2e/test_structure.py
PYTHON_TEST_TOOLS := data s3 nvidia checks peers older tensorflow jax trainers
SCRIPTS := .ci/run e2e/lab e2e/long/on_soft_roce e2e/test-cluster e2e/tools $(filter-out %.py,$(wildcard e2e/lab.d/* packaging/*))

.PHONY: help demo test lint test-rust test-python test-cluster test-long test-long-cluster wheel image-root installed compiled-tests own-cluster-tools bench bench-elastic bench-scale storm crds format
.NOTPARALLEL:

help: ## List these commands
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 14

# The first run should be quick, and the demo measures no speed.
demo: export ROUNDEL_BUILD ?= quick
demo: $(CLUSTER_NEEDS) ## Train the examples on the lab cluster, drain a node under one, and clean up
	@$(ON_CLUSTER) $(ROUNDEL_TOOLS)/venv/bin/python -u -m harness.demo

test: lint test-cluster test-python test-rust ## Install what is needed, and run every check

lint: ## Check formatting, lints, types and the boundaries of crates and files
	@e2e/tools python checks kubernetes
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	ruff format --check
	ruff check
	mypy
	python -m structure
	shellcheck --external-sources $(SCRIPTS)
	helm lint --strict charts/roundel manifests/examples/sweep
	$(ROUNDEL_TOOLS)/actionlint/bin/actionlint

test-rust: ## Test the Rust crates
	@e2e/tools nvidia
	cargo test $(TESTED_CRATES)

test-python: installed ## Test the wheel: every framework and launcher, installing and the benchmark
	@e2e/tools $(PYTHON_TEST_TOOLS)
	$(PYTHON_TESTS) -m 'not long' --durations 10

test-cluster: export ROUNDEL_BUILD ?= test
test-cluster: $(CLUSTER_NEEDS) ## Test the operator on the lab cluster
	@e2e/tools integrations tensorflow
	cargo build $(TESTED_CRATES) --bin kubectl-horovod
	$(ON_CLUSTER) e2e/test-cluster $(PYTEST)
	$(if $(CLUSTER),,pytest e2e/test_lab.py)

test-long: test-long-cluster installed ## Run the tests that are too slow for CI: a real upgrade, kubelet, Slurm, Ray and Spark, RDMA, and long series of faults
	@e2e/tools newest inductor ray spark slurm azurite perfetto buildah supply_chain rdma $(PYTHON_TEST_TOOLS)
	$(PYTHON_TESTS) -m long
	pytest e2e/long --ignore e2e/long/cluster

test-long-cluster: installed
	@e2e/tools release trainers guest
	ROUNDEL_LAB_RELEASE=$(ROUNDEL_TOOLS)/release e2e/lab run pytest e2e/long/cluster

bench-elastic: installed ## Measure recovery beside torchrun, joins, commits, checkpoints, global batches, DDP and trainers
	@e2e/tools s3 trainers
	python -m bench.elastic
	python -m bench.batches
	python -m bench.replicas
	python -m bench.distributed
	python -m bench.trainers

bench: bench-elastic bench-scale ## Measure those, and allreduce and training beside gloo, MPI and Horovod
	@e2e/tools peers horovod newest inductor tensorflow jax data
	python -m bench
	python -m bench.racks
	python -m bench.training

bench-scale: ## Measure the operator at 1,000 pods, beside Kubernetes' Job controller
	cargo build --locked --release --package roundel-scale
	e2e/lab run $(or $(CARGO_TARGET_DIR),target)/release/roundel-scale

storm: ## Train on the lab through 50 seeded faults, and plot it in docs/storm.svg
	e2e/lab run $(ROUNDEL_TOOLS)/venv/bin/python -u -m storm $(STORM)

wheel: ## Build the abi3 wheel into dist/
	packaging/build-wheel

crds: own-cluster-tools ## Generate the CRD from the Rust types, and the Kustomize install from the chart
	cargo run --locked --quiet --package roundel-api --example generate-crds
	packaging/render-install >manifests/install.yaml

format: ## Format all code
	@e2e/tools python
	cargo fmt
	ruff check --quiet --fix-only --select I,RUF022
	ruff format

ifeq ($(ROUNDEL_BUILD),quick)
image-root:
	packaging/build-quick-image-root
else
image-root: wheel
	packaging/build-image-root $(if $(filter test,$(ROUNDEL_BUILD)),--unoptimised-programs)
endif

installed: wheel
	@e2e/tools python
	pip install --quiet --force-reinstall --no-deps dist/roundel-*.whl

compiled-tests:
	cargo test $(TESTED_CRATES) --no-run

own-cluster-tools:
	@e2e/tools python kubernetes
