ifeq ($(filter Linux-x86_64 Linux-aarch64,$(shell uname -sm | tr ' ' -)),)
$(error stacktap needs Linux on x86-64 or arm64. On this system, run it in a Linux VM)
endif

RIG := $(CURDIR)/target/rig
# Debian's and Docker's names. `make dist ARCH=arm64` needs Rust's target and gcc for that architecture.
HOST_ARCH := $(if $(filter aarch64,$(shell uname -m)),arm64,amd64)
ARCH := $(HOST_ARCH)
MACHINE := $(if $(filter arm64,$(ARCH)),aarch64,x86_64)
CROSS := $(if $(filter $(HOST_ARCH),$(ARCH)),,$(MACHINE)-unknown-linux-gnu)
RELEASE := target$(CROSS:%=/%)/release
STACKTAP := $(RELEASE)/stacktap
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
WORKLOADS := integration/workloads
SOME_INTERPRETERS := python-3.8 python-3.12 python-3.15 python-3.14t ruby-2.6 ruby-4.0 openjdk-21 nodejs-24
OTHER_INTERPRETERS := $(addprefix python-3.,9 10 11 13 13t 14) $(addprefix ruby-,2.7 3.1 3.2 3.3 3.4) \
	musl-python static-ruby $(addprefix openjdk-,8 11 17 25) $(addprefix nodejs-,18 20 22 26)
# It has a count of jobs of its own.
CARGO := MAKEFLAGS= cargo
# The flag is for the last crate only: build scripts and macros cannot be static.
STATIC_BINARY := --locked -p stacktap --bin stacktap -- -C target-feature=+crt-static
# The variable points the system tests at the binary of that profile.
CARGO_FOR_TESTS := STACKTAP_PROFILE=quick $(CARGO)
TESTS := --workspace --locked --profile quick --config .cargo/tests.toml
WITH_RATTLER := PYTHONPATH=$(RIG)/rattler
CONDA := $(WITH_RATTLER) scripts/conda-create
export PATH := $(RIG)/go/bin:$(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin
export CARGO_TARGET_DIR := $(CURDIR)/target
# make looks up a plain command on the PATH that it started with; a shell uses the one above.
SHELL := /usr/bin/env bash

.PHONY: build quick-build run lint rust-lint other-lint test test-build test-go test-all bench bench-large-host soak code-order fixture fuzz rig tools test-tools
.DELETE_ON_ERROR:

build: tools
	$(CARGO) rustc --release $(if $(CROSS),--target $(CROSS) --config 'target.$(CROSS).linker="$(MACHINE)-linux-gnu-gcc"') $(STATIC_BINARY) \
		-C link-arg=-Wl,-T,packaging/code-order.ld

quick-build: tools
	$(CARGO) rustc --profile quick $(STATIC_BINARY)

include packaging/packaging.mk

# make run ARGS="--config otel-config/stacktap.yaml". sudo would drop the OTEL_* variables.
run: build
	$(SUDO) $(if $(SUDO),$(addprefix --preserve-env=,$(filter OTEL_%,$(.VARIABLES)))) $(STACKTAP) run $(ARGS)

lint: rust-lint other-lint

rust-lint: test-tools
	cargo fmt --all --check
	$(CARGO_FOR_TESTS) clippy $(TESTS) --all-targets -- -D warnings
	rustfmt --check --edition 2024 $(WORKLOADS)/{names,memory/leaks}.rs docs/examples/service.rs

other-lint: test-tools
	test -z "$$(gofmt -l $(WORKLOADS) docs/examples receiver/collector docker | tee /dev/stderr)"
	for module in $(WORKLOADS)/{gospin,gospans,memory/go,waits/go} docs/examples/go; do (cd $$module && go vet ./...) || exit; done
	for module in receiver/collector docker/demo/search; do (cd $$module && $(GO) vet ./...) || exit; done
	shellcheck $$(grep -l '^#!/usr/bin/env bash' scripts/*) .ci/run packaging/deb/{postinst,prerm,postrm}
	shellcheck --shell=bash integration/survey/{common.sh,programs/*}
	tsc --project receiver/viewer/page
	$(WITH_RATTLER) mypy --strict --cache-dir=target/mypy --scripts-are-modules \
		scripts/{add-layout,add-perl-layout,conda-create,order-code,sbom} docker/demo/*.py docs/examples/*.py

# Cargo's steps wait for each other in any case. Go's come after the Collector, to find its cache.
test-build: test-dist
	$(CARGO_FOR_TESTS) test $(TESTS) --no-run
	$(CARGO_FOR_TESTS) test $(TESTS) --test system --no-run
	$(CARGO_FOR_TESTS) build $(TESTS) --examples
	$(MAKE) --no-print-directory rust-lint

test-go: $(COLLECTOR)
	$(MAKE) --no-print-directory other-lint $(DEMO_SERVICES)
	cd receiver/collector && $(GO) test -vet=off ./...

# Side by side, so that downloads leave no core idle.
test: test-tools
	$(MAKE) --jobs=3 --output-sync=target --no-print-directory test-build test-go rig quick-guest \
		$(SOME_INTERPRETERS:%=$(RIG)/%/.done)
	$(CARGO_FOR_TESTS) test $(TESTS) --no-fail-fast -- $(ARGS)
	$(CARGO_FOR_TESTS) test $(TESTS) --test system -- $(ARGS)

include integration/traces.mk
include integration/memory.mk
include integration/waits.mk

# `test` is in the recipe, since it must come after the prerequisites that later files add.
test-all: all-guests $(RIG)/gospin-1.19 $(patsubst %,$(RIG)/%/.done,sudo ocaml zig numerics perf spies) \
	$(OTHER_INTERPRETERS:%=$(RIG)/%/.done)
	$(MAKE) --no-print-directory test ARGS='$(ARGS) --include-ignored'

# make bench REFERENCE=/path/to/otelcol ARGS="--runs 1", or BASELINE=/path/to/stacktap
bench: build rig $(patsubst %,$(RIG)/%/.done,openjdk-21 nodejs-24 python-3.12 ruby-3.3 perf spies memory-peers)
	cargo run --locked -p stacktap-integration --bin bench -- $(if $(REFERENCE),--reference $(abspath $(REFERENCE))) \
		$(if $(BASELINE),--baseline $(abspath $(BASELINE))) $(ARGS)

bench-large-host: tools
	$(CARGO) run --locked --profile quick -p stacktap-replay --bin large-host

# What `record` is measured beside, and GNU time to measure with.
$(RIG)/perf/.done: | test-tools
	scripts/unpack-debian bookworm $(@D) time linux-perf libbabeltrace1 libcap2 libdw1 libelf1 libnuma1 libopencsd1 \
		libperl5.36 libpython3.11 libslang2 libunwind8
	touch $@

# make soak ARGS="--minutes 6"
soak: override ARGS += --parts soak
soak: bench

# Cargo does not know that the binary depends on that order.
code-order: override ARGS += --parts code-order
code-order: bench
	touch receiver/cli/src/main.rs

# make fixture NAME=python-3.12
RUNTIME_OF_FIXTURE := ocaml:ocaml openblas:numerics numba:numerics greenlet:numerics jit-of-python:python-3.14 \
	perf-trampolines:python-3.12 subinterpreter:python-3.14 virtual-thread:openjdk-21 webassembly:nodejs-24
fixture: test-tools $(patsubst %,$(RIG)/%/.done,$(filter python-% ruby-% openjdk-% nodejs-%,$(NAME:%-yjit=%)) \
	$(patsubst $(NAME):%,%,$(filter $(NAME):%,$(RUNTIME_OF_FIXTURE))))
	$(CARGO) run --locked --profile quick -p stacktap-replay --bin record-fixture -- $(NAME)

# make fuzz FUZZ_SECONDS=600 ARGS=go_tables
fuzz: FUZZ_SECONDS ?= 30
fuzz: $(RIG)/libfuzzer/.done
	MAKEFLAGS= scripts/fuzz $(RIG)/libfuzzer/usr/lib/llvm-14/lib/libFuzzer.a $(FUZZ_SECONDS) $(ARGS)

$(RIG)/libfuzzer/.done: | test-tools
	scripts/unpack-debian bookworm $(@D) libfuzzer-14-dev
	touch $@

tools:
	@scripts/install-tools build

test-tools: tools
	@scripts/install-tools test

rig: $(addprefix $(RIG)/,otelcol goroot pprof gospin gospin-cgo gospin-cgo-stripped gospin-pie-stripped names-rs \
	redis-server debuginfod/.done docker/.done etcd/.done kubernetes/.done compose/.done)

$(RIG)/otelcol: | $(COLLECTOR)
	mkdir -p $(@D)
	ln -sf $(CURDIR)/$(COLLECTOR) $@

# A test has no Go on its PATH.
$(RIG)/goroot: | test-tools
	mkdir -p $(@D)
	ln -sfn "$$(go env GOROOT)" $@

$(RIG)/pprof: | test-tools
	$(GO) build -o $@ cmd/pprof

# Servers are unpacked, not installed: installing one would start it, machine-wide.
$(RIG)/debuginfod/.done: PACKAGES := bookworm $(RIG)/debuginfod debuginfod libmicrohttpd12 libdebuginfod1 libdw1 libelf1
$(RIG)/docker/.done: PACKAGES := bookworm $(RIG)/docker docker.io containerd runc
$(RIG)/etcd/.done: PACKAGES := trixie $(RIG)/etcd etcd-server
$(RIG)/sudo/.done: PACKAGES := bookworm $(RIG)/sudo sudo
$(addprefix $(RIG)/,debuginfod/.done docker/.done etcd/.done sudo/.done): | test-tools
	scripts/unpack-debian $(PACKAGES)
	touch $@

# Debian's redis-server package holds only this link, and a service.
$(RIG)/redis-server: | test-tools
	mkdir -p $(@D)
	ln -sf /usr/bin/redis-check-rdb $@

$(RIG)/kubernetes/.done: SPECS := kubernetes-server=1.34 kubernetes-client=1.34
$(RIG)/compose/.done: SPECS := docker-compose kubernetes-helm
$(RIG)/spies/.done: SPECS := py-spy rbspy
$(RIG)/ocaml/.done: SPECS := ocaml=5.3
$(RIG)/zig/.done: SPECS := zig=0.15
# Later releases of OpenBLAS crash on some CPUs when they are made to use their kernels for Haswell.
$(RIG)/numerics/.done: SPECS := python=3.12 greenlet numba numpy uvloop 'libblas=*=*openblas' libopenblas=0.3.28
$(patsubst %,$(RIG)/%/.done,kubernetes compose spies ocaml zig numerics): | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) $(SPECS)
	touch $@

$(RIG)/python-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) 'python=$(*:t=).*$(if $(filter %t,$*),=*_cp$(subst .,,$*))'
	touch $@

$(RIG)/ruby-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) ruby=$*
	touch $@

$(RIG)/openjdk-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) openjdk=$*
	touch $@

$(RIG)/nodejs-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) nodejs=$*
	touch $@

# No registry has these two, so they are built from Debian's sources.
$(RIG)/musl-python/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian --source trixie $(@D)/source python3.13
	sed -i 's/--print-multiarch/--no-multiarch-for-musl/' $(@D)/source/configure
	cd $(@D)/source && CC=musl-gcc PKG_CONFIG=false ./configure --quiet --prefix=$(@D) \
		--without-ensurepip --without-mimalloc --disable-test-modules OPT=-O1
	$(MAKE) -s -C $(@D)/source -j$$(nproc) COMPILEALL_OPTS=-h install >/dev/null
	ln -s python3 $(@D)/bin/python
	rm -rf $(@D)/source
	touch $@

$(RIG)/static-ruby/.done: | test-tools
	rm -rf $(@D)
	scripts/unpack-debian --source trixie $(@D)/source ruby3.3
	cd $(@D)/source && ./configure --quiet --disable-yjit optflags=-O2 debugflags= && $(MAKE) -s -j$$(nproc) miniruby
	install -D -s $(@D)/source/miniruby $(@D)/bin/ruby
	rm -rf $(@D)/source
	touch $@

$(RIG)/names-rs: $(WORKLOADS)/names.rs | test-tools
	mkdir -p $(@D)
	MAKEFLAGS= rustc --edition 2024 -O -g -D warnings -o $@ $<

GO_SOURCES := $(wildcard $(WORKLOADS)/gospin/*)
$(RIG)/gospin: GO_BUILD := CGO_ENABLED=0 go build
$(RIG)/gospin-cgo: GO_BUILD := CGO_ENABLED=1 go build
$(RIG)/gospin-cgo-stripped: GO_BUILD := CGO_ENABLED=1 go build -ldflags='-s -w'
$(RIG)/gospin-pie-stripped: GO_BUILD := CGO_ENABLED=1 go build -buildmode=pie -ldflags='-s -w -extldflags=-fuse-ld=lld'
$(addprefix $(RIG)/,gospin gospin-cgo gospin-cgo-stripped gospin-pie-stripped): $(GO_SOURCES) | test-tools
	cd $(WORKLOADS)/gospin && $(GO_BUILD) -o $@ .

# Debian 12's Go writes the older form of the line table.
$(RIG)/gospin-1.19: $(GO_SOURCES) | test-tools
	scripts/unpack-debian bookworm $(RIG)/go-1.19 golang-1.19-go golang-1.19-src
	cd $(WORKLOADS)/gospin && CGO_ENABLED=0 GOROOT=$(RIG)/go-1.19/usr/lib/go-1.19 $(RIG)/go-1.19/usr/lib/go-1.19/bin/go build -ldflags='-s -w' -o $@ .

include integration/guests.mk
include integration/survey.mk
include $(wildcard integration/runtimes/*.mk)
