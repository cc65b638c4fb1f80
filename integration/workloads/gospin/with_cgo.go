package main

/*
__attribute__((noinline)) void c_leaf(void) {
	for (long turn = 0; turn < 3000000; turn++)
		__asm__ volatile("");
}
*/
import "C"

//go:noinline
func inC() {
	C.c_leaf()
}
