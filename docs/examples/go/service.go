// Command service is a Go service that says which span it works for.
package main

import (
	"context"
	"runtime/pprof"
)

//go:noinline
func handleRequest(context.Context) {
	for turn := 0; turn < 1_500_000_000; turn++ {
	}
}

func main() {
	// A real service has these from its tracing library.
	ctx, traceID, spanID := context.Background(), "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

	pprof.Do(ctx, pprof.Labels("trace_id", traceID, "span_id", spanID), handleRequest)
}
