package main

/*
// This moves Go's own thread-local variable from its usual place.
__thread volatile long turns[5] __attribute__((aligned(64)));

void count_turns(void) {
	for (turns[0] = 0; turns[0] < 200000; turns[0]++)
		;
}
*/
import "C"

func inC() { C.count_turns() }
