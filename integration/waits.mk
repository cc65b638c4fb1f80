# The programs that the tests of waits, tasks and labels need.
GO_WAITS := $(wildcard $(WORKLOADS)/waits/go/*)

rig: $(RIG)/gowaits
test-all: $(GO_RELEASES:%=$(RIG)/gowaits-go%) $(RIG)/gowaits-arm64

$(RIG)/gowaits-arm64: GO_TARGET := GOARCH=arm64
$(RIG)/gowaits $(RIG)/gowaits-arm64: $(GO_WAITS) | test-tools
	cd $(WORKLOADS)/waits/go && CGO_ENABLED=0 $(GO_TARGET) go build -ldflags='-s -w' -o $@ .

$(RIG)/gowaits-go1.19: $(GO_WAITS) | $(RIG)/gospin-1.19
	cd $(WORKLOADS)/waits/go && CGO_ENABLED=0 GOROOT=$(RIG)/go-1.19/usr/lib/go-1.19 $(RIG)/go-1.19/usr/lib/go-1.19/bin/go build -o $@ .

$(RIG)/gowaits-go%: $(GO_WAITS) | test-tools
	cd $(WORKLOADS)/waits/go && CGO_ENABLED=0 GOTOOLCHAIN=go$* go build -buildmode=pie -ldflags='-s -w' -o $@ .
