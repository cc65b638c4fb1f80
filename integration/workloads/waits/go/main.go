// Goroutines that wait, or that burn CPU time under labels.
//
//	gowaits orders ROUNDS OTHER_GOROUTINES | deadlock | labels
package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"sync"
	"time"
)

//go:noinline
func fetchRow() time.Duration {
	start := time.Now()
	time.Sleep(300 * time.Millisecond)
	return time.Since(start)
}

//go:noinline
func callBank() time.Duration {
	start := time.Now()
	<-time.After(100 * time.Millisecond)
	return time.Since(start)
}

//go:noinline
func linger(done chan bool) { <-done }

func orders(rounds, others int) {
	for ; others > 0; others-- {
		go linger(make(chan bool))
	}
	time.Sleep(100 * time.Millisecond)
	fmt.Println("ready")
	var row, bank time.Duration
	pprof.Do(context.Background(), pprof.Labels("route", "/order"), func(context.Context) {
		for ; rounds > 0; rounds-- {
			row += fetchRow()
			bank += callBank()
		}
	})
	fmt.Println("took", row.Seconds(), bank.Seconds())
}

func take(lock *sync.Mutex) { lock.Lock() }

func lockBoth(first, second *sync.Mutex, both *sync.WaitGroup) {
	first.Lock()
	both.Done()
	both.Wait()
	take(second)
}

func lockForwards(locks *[2]sync.Mutex, both *sync.WaitGroup)  { lockBoth(&locks[0], &locks[1], both) }
func lockBackwards(locks *[2]sync.Mutex, both *sync.WaitGroup) { lockBoth(&locks[1], &locks[0], both) }

func networkRead() {
	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	connection, _ := net.Dial("tcp", listener.Addr().String())
	connection.Read(make([]byte, 1))
	listener.Close()
}

// It prints Go's own dump.
func deadlock() {
	var locks [2]sync.Mutex
	var both sync.WaitGroup
	both.Add(2)
	go lockForwards(&locks, &both)
	go lockBackwards(&locks, &both)
	go networkRead()
	time.Sleep(200 * time.Millisecond)
	dump := make([]byte, 1<<20)
	fmt.Printf("%s\nready\n", dump[:runtime.Stack(dump, true)])
	time.Sleep(time.Hour)
}

//go:noinline
func burn(length time.Duration) {
	for start := time.Now(); time.Since(start) < length; {
	}
}

// Of its CPU time `/search` has three quarters. Each request has an id of its own.
func labels() {
	fmt.Println("ready")
	for id := 0; ; id++ {
		route := []string{"/search", "/search", "/search", "/cart"}[id%4]
		own := pprof.Labels("route", route, "user", "ann", "request", strconv.Itoa(id), "service.name", "bank")
		pprof.Do(context.Background(), own, func(context.Context) { burn(1300 * time.Microsecond) })
	}
}

func main() {
	number := func(index int) int {
		value, _ := strconv.Atoi(os.Args[index])
		return value
	}
	switch os.Args[1] {
	case "orders":
		orders(number(2), number(3))
	case "deadlock":
		deadlock()
	case "labels":
		labels()
	}
}
