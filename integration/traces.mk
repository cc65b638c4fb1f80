# The programs that the tests of trace links need.
SPAN_SOURCES := $(wildcard $(WORKLOADS)/gospans/*)
EXAMPLES := docs/examples
GO_RELEASES := 1.19 1.21.13 1.23.12 1.24.9 1.25.3 1.27.5

rig: $(addprefix $(RIG)/,gospans-plain gospans-cgo-stripped gospans-pie-stripped example-c example-rust example-go)
test-all: $(GO_RELEASES:%=$(RIG)/gospans-go%)

$(RIG)/gospans-plain: GO_BUILD := CGO_ENABLED=0 go build
$(RIG)/gospans-cgo-stripped: GO_BUILD := CGO_ENABLED=1 go build -ldflags='-s -w'
$(RIG)/gospans-pie-stripped: GO_BUILD := CGO_ENABLED=1 go build -buildmode=pie -ldflags='-s -w'
$(addprefix $(RIG)/gospans-,plain cgo-stripped pie-stripped): $(SPAN_SOURCES) | test-tools
	cd $(WORKLOADS)/gospans && $(GO_BUILD) -o $@ .

$(RIG)/gospans-go1.19: $(SPAN_SOURCES) | $(RIG)/gospin-1.19
	cd $(WORKLOADS)/gospans && CGO_ENABLED=0 GOROOT=$(RIG)/go-1.19/usr/lib/go-1.19 $(RIG)/go-1.19/usr/lib/go-1.19/bin/go build -o $@ .

# Go downloads its other releases as modules.
$(RIG)/gospans-go%: $(SPAN_SOURCES) | test-tools
	cd $(WORKLOADS)/gospans && CGO_ENABLED=0 GOTOOLCHAIN=go$* go build -ldflags='-s -w' -o $@ .

$(RIG)/otel_context.o: $(EXAMPLES)/otel_context.c $(EXAMPLES)/otel_context.h | test-tools
	mkdir -p $(@D)
	cc -O2 -Wall -Werror -c -o $@ $<

$(RIG)/example-c: $(EXAMPLES)/service.c $(RIG)/otel_context.o
	cc -O2 -Wall -Werror -o $@ $^ -Wl,--export-dynamic-symbol=otel_thread_ctx_v1

$(RIG)/example-rust: $(EXAMPLES)/service.rs $(RIG)/otel_context.o
	MAKEFLAGS= rustc --edition 2024 -O -D warnings -o $@ $< -C link-arg=$(RIG)/otel_context.o \
		-C link-arg=-Wl,--export-dynamic-symbol=otel_thread_ctx_v1

$(RIG)/example-go: $(wildcard $(EXAMPLES)/go/*) | test-tools
	cd $(EXAMPLES)/go && CGO_ENABLED=0 go build -o $@ .
