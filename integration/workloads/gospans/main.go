// Command gospans has two threads that alternate between known spans: gospans ROUNDS.
// In spanN every byte of the span id is N, and every byte of the trace id is 0xa0 + N.
package main

import (
	"context"
	"fmt"
	"os"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
)

//go:noinline
func burn() {
	for turn := 0; turn < 1000000; turn++ {
	}
}

//go:noinline
func span1(context.Context) { burn() }

//go:noinline
func span2(context.Context) { burn(); inC() }

//go:noinline
func span3(context.Context) { burn() }

//go:noinline
func span4(context.Context) { burn() }

//go:noinline
func outside(context.Context) { burn() }

// labels has `others` further labels, which make a map grow.
func labels(number, others int) pprof.LabelSet {
	pairs := []string{"trace_id", strings.Repeat(fmt.Sprintf("a%d", number), 16)}
	for other := 0; other < others; other++ {
		pairs = append(pairs, fmt.Sprintf("span_%02d", other), "ffffffffffffffff")
	}
	return pprof.Labels(append(pairs, "span_id", strings.Repeat(fmt.Sprintf("0%d", number), 8))...)
}

func main() {
	rounds, err := strconv.Atoi(os.Args[1])
	if err != nil {
		panic(err)
	}
	fmt.Println("ready")
	fmt.Scanln()
	var threads sync.WaitGroup
	alternate := func(number int, first, second func(context.Context)) {
		defer threads.Done()
		for round := 0; round < rounds; round++ {
			pprof.Do(context.Background(), labels(number, 0), first)
			pprof.Do(context.Background(), labels(number+1, round%28), second)
			pprof.Do(context.Background(), pprof.Labels("span_id", "not a span's id!"), outside)
			outside(context.Background())
		}
	}
	threads.Add(2)
	go alternate(1, span1, span2)
	go alternate(3, span3, span4)
	threads.Wait()
}
