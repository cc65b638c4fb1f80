// Leaks 200 MB and allocates ten times as much. With "stay" it then waits, and with "grow" it never stops leaking.
package main

import (
	"os"
	"runtime"
	"time"
)

var cache [][]byte
var seen []byte

// Small enough to be inlined.
func piece() []byte { return make([]byte, 4096) }

//go:noinline
func leak(bytes int) {
	for done := 0; done < bytes; done += 4096 {
		cache = append(cache, piece())
		cache[len(cache)-1][0] = 1
	}
}

//go:noinline
func churn() {
	for done := 0; done < 2_000_000_000; done += 16384 {
		seen = make([]byte, 16384)
	}
}

func main() {
	scene := append(os.Args, "")[1]
	for scene == "grow" {
		leak(2 << 20)
		time.Sleep(20 * time.Millisecond)
	}
	leak(200_000_000)
	churn()
	// What is allocated during a collection survives it.
	runtime.GC()
	writeOwnProfile()
	if scene == "stay" {
		time.Sleep(time.Hour)
	}
}
