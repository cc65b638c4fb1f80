// Shared by the workloads: burning CPU time in a frame that the compiler must keep.
#pragma once
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __clang__
#define KEEP __attribute__((noinline))
#else
#define KEEP __attribute__((noipa))
#endif
#define INLINED static inline __attribute__((always_inline))
// After a call, keeps it from becoming a jump.
#define NO_TAIL_CALL() __asm__ volatile("")

INLINED long cpu_microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

// Repeats the statement after it for this much of the thread's CPU time.
#define FOR_MILLISECONDS(time) \
	for (long end_ = cpu_microseconds() + (time) * 1000L; cpu_microseconds() < end_;)

INLINED void burn(long milliseconds)
{
	FOR_MILLISECONDS(milliseconds)
	for (long turn = 0; turn < 1000000; turn++)
		__asm__ volatile("");
}

// Tells the test that this point is reached, and waits for its word to go on.
INLINED void meet_test(void)
{
	puts("ready");
	fflush(stdout);
	getchar();
}
