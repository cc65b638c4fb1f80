// Touches and releases pages in ways whose sizes are known. The first argument names the scene.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))
#define MIB (1L << 20)
#define SIZE (32 * MIB)

static char *map(long bytes, int flags)
{
	return mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
}

static inline __attribute__((always_inline)) char *touch(char *start, long bytes)
{
	for (long at = 0; at < bytes; at += 4096)
		((volatile char *)start)[at] = 1;
	return start;
}

static volatile long result;
#define SCENE(name, expression) KEEP void name(void) { result = (long)(expression); }

SCENE(stay, touch(map(SIZE, 0), SIZE))
SCENE(populate, map(SIZE, MAP_POPULATE))
SCENE(read_into, read(open("/dev/urandom", O_RDONLY), map(SIZE, 0), SIZE))
SCENE(remap, mremap(touch(map(SIZE, 0), SIZE), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, map(SIZE, 0)))
SCENE(shrink, mremap(touch(map(2 * SIZE, 0), 2 * SIZE), 2 * SIZE, SIZE, 0))
SCENE(unmap, munmap(touch(map(SIZE, 0), SIZE), SIZE))
SCENE(advise, madvise(touch(map(SIZE, 0), SIZE), SIZE, MADV_DONTNEED))
SCENE(lower_break, brk(touch(sbrk(SIZE), SIZE)))
SCENE(in_child, touch(map(SIZE, 0), SIZE))

KEEP void huge(void)
{
	char *start = map(SIZE + 2 * MIB, 0);

	start += -(long)start % (2 * MIB) + 2 * MIB;
	madvise(start, SIZE, MADV_HUGEPAGE);
	touch(start, SIZE);
}

KEEP void in_file(void)
{
	int file = memfd_create("shared", 0);

	result = ftruncate(file, SIZE);
	touch(mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), SIZE);
}

KEEP void rewrite(char *start)
{
	touch(start, SIZE);
}

// As a server does that has a child write a snapshot.
static void snapshot(void)
{
	stay();
	usleep(1200000);

	pid_t child = fork();

	if (!child)
		pause();
	rewrite((char *)result);
	kill(child, SIGKILL);
	wait(0);
	usleep(300000);
}

KEEP void leak(long step, long pause)
{
	for (;; usleep(pause))
		touch(map(step, 0), step);
}

int main(int count, char **arguments)
{
	const char *scene = count > 1 ? arguments[1] : "";

	if (!strcmp(scene, "grow"))
		leak(2 * MIB, 20000);
	if (!strcmp(scene, "snapshot"))
		return snapshot(), 0;
	stay();
	if (!strcmp(scene, "stay"))
		pause();
	populate(), read_into(), remap(), shrink(), unmap(), advise(), lower_break(), huge(), in_file();
	if (!fork()) {
		in_child();
		return 0;
	}
	wait(0);
	usleep(400000);
}
