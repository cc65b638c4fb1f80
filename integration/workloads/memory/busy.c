// Allocates as fast as it can. `blocks N` makes N pairs of calls. The other scenes print a dot for each round:
// `mixed` fills and frees blocks of many sizes, and `pages` does nothing but take fresh pages.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SLOTS 4096

static void *volatile slots[SLOTS];

static void replace(unsigned number, size_t bytes)
{
	free(slots[number % SLOTS]);
	slots[number % SLOTS] = memset(malloc(bytes), 1, bytes);
}

int main(int count, char **arguments)
{
	unsigned state = 1;

	if (count > 2) {
		for (long call = atol(arguments[2]); call > 0; call--)
			replace(call, 64);
		return 0;
	}
	do {
		for (int turn = 0; turn < 2000 && arguments[1][0] == 'm'; turn++) {
			state = state * 1664525 + 1013904223;
			// One in 256 is large enough to be mapped.
			replace(state >> 8, state >> 24 ? 16 << (state >> 12) % 11 : 1 << 20);
		}
		if (arguments[1][0] == 'p')
			munmap(memset(mmap(0, 4 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 4 << 20), 4 << 20);
	} while (write(1, ".", 1) == 1);
}
