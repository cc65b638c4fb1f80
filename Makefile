ifneq ($(shell uname -sm),Linux x86_64)
$(error stacktap needs Linux on x86-64. On this system, run it in a Linux VM)
endif

RIG := $(CURDIR)/target/rig
STACKTAP := target/release/stacktap
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
WORKLOADS := integration/workloads
BUILDER := go.opentelemetry.io/collector/cmd/builder@v0.165.0
SUITE_OF_LINUX_5.10 := bullseye
SUITE_OF_LINUX_6.1 := bookworm
SUITE_OF_LINUX_6.12 := trixie
SOME_INTERPRETERS := python-3.8 python-3.15 python-3.14t ruby-2.6 ruby-4.0
OTHER_INTERPRETERS := $(addprefix python-3.,9 10 11 12 13 13t 14) $(addprefix ruby-,2.7 3.1 3.2 3.3 3.4) \
	musl-python static-ruby
# It has a count of jobs of its own.
CARGO := MAKEFLAGS= cargo
CONDA := micromamba create -q -y --override-channels -c conda-forge -p
export PATH := $(RIG)/go/bin:$(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin
export CARGO_TARGET_DIR := $(CURDIR)/target
# make looks up a plain command on the PATH that it started with; a shell uses the one above.
SHELL := /usr/bin/env bash

.PHONY: build run lint test test-build test-all bench soak fuzz rig tools test-tools
.DELETE_ON_ERROR:

build: tools
	$(CARGO) build --release --locked -p stacktap

# make run ARGS="--config otel-config/stacktap.yaml". sudo would drop the OTEL_* variables.
run: build
	$(SUDO) $(if $(SUDO),$(addprefix --preserve-env=,$(filter OTEL_%,$(.VARIABLES)))) $(STACKTAP) run $(ARGS)

lint: test-tools
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	rustfmt --check --edition 2024 $(WORKLOADS)/names.rs docs/examples/service.rs
	test -z "$$(gofmt -l $(WORKLOADS) docs/examples | tee /dev/stderr)"
	for module in $(WORKLOADS)/{gospin,gospans} docs/examples/go; do (cd $$module && go vet ./...) || exit; done
	shellcheck $$(grep -l '^#!/usr/bin/env bash' scripts/*) .ci/run
	tsc --project receiver/viewer/page
	mypy --strict --cache-dir=target/mypy scripts/add-layout

test-build: lint
	$(CARGO) test --workspace --locked --no-run

# Side by side, so that downloads and the linker's single thread leave no core idle.
test: test-tools
	$(MAKE) --jobs=3 --output-sync=target --no-print-directory build test-build rig $(RIG)/linux-5.10/vmlinuz \
		$(SOME_INTERPRETERS:%=$(RIG)/%/.done)
	cargo test --workspace --locked --no-fail-fast -- $(ARGS)

include integration/traces.mk

test-all: override ARGS += --include-ignored
test-all: $(RIG)/linux-6.1/vmlinuz $(RIG)/linux-6.12/vmlinuz $(RIG)/gospin-1.19 \
	$(OTHER_INTERPRETERS:%=$(RIG)/%/.done) test

# make bench REFERENCE=/path/to/otelcol ARGS="--runs 1"
bench: build rig
	cargo run --locked -p stacktap-integration --bin bench -- $(if $(REFERENCE),--reference $(abspath $(REFERENCE))) $(ARGS)

# make soak ARGS="--minutes 6"
soak: override ARGS += --parts soak
soak: bench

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

rig: $(addprefix $(RIG)/,otelcol pprof gospin gospin-cgo gospin-cgo-stripped gospin-pie-stripped names-rs \
	redis-server debuginfod/.done docker/.done etcd/.done kubernetes/.done)

$(RIG)/otelcol: integration/collector/manifest.yaml | test-tools
	mkdir -p $(RIG)/collector
	cd $(RIG)/collector && go run $(BUILDER) --config $(abspath $<)
	mv $(RIG)/collector/build/otelcol $@

$(RIG)/pprof: | test-tools
	go build -o $@ cmd/pprof

$(RIG)/linux-%/vmlinuz: | test-tools
	scripts/unpack-debian $(SUITE_OF_LINUX_$*) $(@D)/root linux-image-cloud-amd64
	xz --decompress --stdout --force "$$(find $(@D)/root -name 'brd.ko*')" >$(@D)/brd.ko
	cp $(@D)/root/boot/vmlinuz-* $@
	rm -rf $(@D)/root

# Servers are unpacked, not installed: installing one would start it, machine-wide.
$(RIG)/debuginfod/.done: PACKAGES := bookworm $(RIG)/debuginfod debuginfod libmicrohttpd12 libdebuginfod1 libdw1 libelf1
$(RIG)/docker/.done: PACKAGES := bookworm $(RIG)/docker docker.io containerd runc
$(RIG)/etcd/.done: PACKAGES := trixie $(RIG)/etcd etcd-server
$(addprefix $(RIG)/,debuginfod/.done docker/.done etcd/.done): | test-tools
	scripts/unpack-debian $(PACKAGES)
	touch $@

# Debian's redis-server package holds only this link, and a service.
$(RIG)/redis-server: | test-tools
	mkdir -p $(@D)
	ln -sf /usr/bin/redis-check-rdb $@

$(RIG)/kubernetes/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) kubernetes-server=1.34 kubernetes-client=1.34
	touch $@

$(RIG)/python-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) 'python=$(*:t=).*$(if $(filter %t,$*),=*_cp$(subst .,,$*))'
	touch $@

$(RIG)/ruby-%/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) ruby=$*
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
	rustc --edition 2024 -O -g -D warnings -o $@ $<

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
