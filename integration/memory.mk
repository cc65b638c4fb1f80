# The programs and allocators that the tests of memory profiles need.
GO_LEAKS := $(wildcard $(WORKLOADS)/memory/go/*)

rig: $(addprefix $(RIG)/,goleaks goleaks-unprofiled leaks-rs allocators/.done)
test-all: $(GO_RELEASES:%=$(RIG)/goleaks-go%) $(RIG)/goleaks-arm64

$(RIG)/goleaks: GO_BUILD := CGO_ENABLED=0 go build -ldflags='-s -w'
$(RIG)/goleaks-unprofiled: GO_BUILD := CGO_ENABLED=0 go build -tags unprofiled
$(RIG)/goleaks-arm64: GO_BUILD := CGO_ENABLED=0 GOARCH=arm64 go build -ldflags='-s -w'
$(addprefix $(RIG)/,goleaks goleaks-unprofiled goleaks-arm64): $(GO_LEAKS) | test-tools
	cd $(WORKLOADS)/memory/go && $(GO_BUILD) -o $@ .

$(RIG)/goleaks-go1.19: $(GO_LEAKS) | $(RIG)/gospin-1.19
	cd $(WORKLOADS)/memory/go && CGO_ENABLED=0 GOROOT=$(RIG)/go-1.19/usr/lib/go-1.19 $(RIG)/go-1.19/usr/lib/go-1.19/bin/go build -o $@ .

$(RIG)/goleaks-go%: $(GO_LEAKS) | test-tools
	cd $(WORKLOADS)/memory/go && CGO_ENABLED=0 GOTOOLCHAIN=go$* go build -buildmode=pie -ldflags='-s -w' -o $@ .

$(RIG)/leaks-rs: $(WORKLOADS)/memory/leaks.rs | test-tools
	mkdir -p $(@D)
	MAKEFLAGS= rustc --edition 2024 -O -D warnings -o $@ $<

$(RIG)/allocators/.done: | test-tools
	scripts/unpack-debian bookworm $(@D) libjemalloc2 libjemalloc-dev libtcmalloc-minimal4 libgoogle-perftools-dev libmimalloc2.0
	touch $@

$(RIG)/memory-peers/.done: | test-tools
	rm -rf $(@D)
	$(CONDA) $(@D) python=3.12 memray heaptrack
	touch $@
