//go:build !unprofiled

package main

import (
	"os"
	"runtime"
	"runtime/pprof"
)

// At the usual rate, 200 MB are known only to within 5%.
func init() {
	if append(os.Args, "")[1] != "busy" {
		runtime.MemProfileRate = 32 << 10
	}
}

func writeOwnProfile() {
	if file, err := os.Create(os.Getenv("OWN_PROFILE")); err == nil {
		_ = pprof.WriteHeapProfile(file)
	}
}
