// Leaks 200 MB and allocates ten times as much. With "stay" it then waits. With "grow" it never stops
// leaking, and with "busy" it makes garbage and prints a dot for each round.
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
	for scene == "busy" {
		for count := 0; count < 50_000; count++ {
			seen = make([]byte, 16+count%128)
		}
		os.Stdout.WriteString(".")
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
