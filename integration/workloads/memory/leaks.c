// Allocates in ways whose sizes are known. The first argument names the scene.
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))
#define MB 1000000L
#define PIECE 4000
#define REPEAT(bytes, piece) for (long done = 0; done < (bytes); done += (piece))

// The compiler may not drop a call whose result it stores here.
static void *volatile kept;

KEEP void leak(void)
{
	REPEAT(200 * MB, PIECE) memset(kept = malloc(PIECE), 1, PIECE);
}

KEEP void churn(void)
{
	REPEAT(2000 * MB, 25000) {
		kept = malloc(25000);
		free(kept);
	}
}

#define KEEPS_10_MB(name, call) KEEP void name(void) { REPEAT(10 * MB, 10000) kept = call; }
#define DROPS_10_MB(name, call) KEEP void name(void) { REPEAT(10 * MB, 10000) free(kept = call); }

static inline __attribute__((always_inline)) void *posix_aligned(void)
{
	void *block;

	return posix_memalign(&block, 64, 10000) ? 0 : block;
}

KEEPS_10_MB(keep_calloc, calloc(100, 100))
KEEPS_10_MB(keep_aligned, aligned_alloc(16 * 4, 10048))
KEEPS_10_MB(keep_posix, posix_aligned())
KEEPS_10_MB(keep_realloc, realloc(kept = 0, 10000))
DROPS_10_MB(drop_calloc, calloc(100, 100))
DROPS_10_MB(drop_memalign, memalign(256, 10000))
DROPS_10_MB(drop_posix, posix_aligned())

static void *blocks[1000];

KEEP void fill(void)
{
	for (int index = 0; index < 1000; index++)
		blocks[index] = malloc(10000);
}

KEEP void enlarge(void)
{
	for (int index = 0; index < 1000; index++)
		blocks[index] = realloc(blocks[index], 20000);
}

KEEP void *release(void *unused)
{
	for (int index = 0; index < 1000; index++)
		free(blocks[index]);
	return unused;
}

KEEP void fail(void)
{
	volatile size_t too_much = 1L << 60;

	kept = malloc(too_much);
	kept = 0;
}

KEEPS_10_MB(in_child, malloc(10000))
KEEPS_10_MB(before_exec, malloc(10000))
KEEPS_10_MB(after_exec, malloc(10000))

static void release_at_exit(void)
{
	release(0);
}

static void calls(char *program)
{
	pthread_t thread;

	keep_calloc(), keep_aligned(), keep_posix(), keep_realloc();
	drop_calloc(), drop_memalign(), drop_posix(), fail();
	fill();
	pthread_create(&thread, 0, release, 0);
	pthread_join(thread, 0);
	fill();
	enlarge();
	// The child frees its own copies only.
	if (!fork()) {
		release(0);
		in_child();
		_exit(0);
	}
	if (!fork()) {
		before_exec();
		execl(program, program, "exec", (char *)0);
	}
	while (wait(0) > 0)
		;
	atexit(release_at_exit);
}

// More blocks than the table has room for. Only their headers are touched.
KEEP void hoard(void)
{
	REPEAT(4000 * MB, 40000) kept = malloc(40000);
}

int main(int count, char **arguments)
{
	const char *scene = count > 1 ? arguments[1] : "";

	if (!strcmp(scene, "calls"))
		calls(arguments[0]);
	else if (!strcmp(scene, "exec"))
		after_exec();
	else if (!strcmp(scene, "hoard"))
		hoard(), leak();
	else
		leak(), churn();
	return 0;
}
