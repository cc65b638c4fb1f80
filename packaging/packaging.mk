# What is shipped: the Collector distribution, packages, images and the demo. The Makefile includes this.

BUILDER := go.opentelemetry.io/collector/cmd/builder@v0.165.0
# The builder's own flags, so that everything in Go shares one build cache.
GO := CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath" go
COLLECTOR := $(RELEASE)/otelcol-stacktap
DEMO_SERVICES := target/demo/search target/demo/thumbnails

.PHONY: collector dist test-dist images demo demo-down go-tools

go-tools: tools
	@scripts/install-tools go

collector: build $(COLLECTOR)

$(COLLECTOR): otel-config/builder-manifest.yaml \
		$(filter-out %_test.go,$(wildcard receiver/collector/*.go receiver/collector/go.*)) | go-tools
	$(GO) run $(BUILDER) --config $< --skip-compilation
	cd target/collector && GOARCH=$(ARCH) $(GO) build -ldflags='-s -w' -o $(CURDIR)/$@ .
	touch $@

# A binary for another architecture cannot write its own manual.
dist: build $(if $(CROSS),quick-build)
	scripts/package $(STACKTAP) $(ARCH) target/dist $(if $(CROSS),target/quick/stacktap)

test-dist: quick-build
	scripts/package target/quick/stacktap $(HOST_ARCH) target/quick/dist

images: collector
	scripts/build-images $(RELEASE) $(ARCH)

demo: images $(DEMO_SERVICES)
	@scripts/demo up target/demo

demo-down:
	@scripts/demo down

target/demo/search: $(wildcard docker/demo/search/*) | go-tools
	cd docker/demo/search && $(GO) build -o $(CURDIR)/$@ .

target/demo/thumbnails: docker/demo/thumbnails.c | tools
	mkdir -p $(@D)
	cc -O2 -Wall -Werror -static -o $@ $<
