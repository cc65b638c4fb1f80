// Command gospin burns CPU in Go, on the system stack and in C: gospin SECONDS.
package main

import (
	"os"
	"runtime"
	"strconv"
	"time"
)

type server struct{ state uint64 }

// mix is small enough to be inlined.
func mix(state uint64) uint64 {
	return state*6364136223846793005 + state>>7 + 1 // the line that the tests look for
}

//go:noinline
func (s *server) Serve() {
	state := s.state
	for turn := 0; turn < 1000000; turn++ {
		state = mix(state)
	}
	s.state = state
}

// onSystemStack spends its time in a traceback, which the runtime takes on the system stack.
//
//go:noinline
func onSystemStack() {
	var callers [32]uintptr
	for turn := 0; turn < 3000; turn++ {
		runtime.Callers(0, callers[:])
	}
}

func main() {
	seconds, err := strconv.ParseFloat(os.Args[1], 64)
	if err != nil {
		panic(err)
	}
	var service server
	for start := time.Now(); time.Since(start).Seconds() < seconds; {
		service.Serve()
		onSystemStack()
		inC()
	}
}
