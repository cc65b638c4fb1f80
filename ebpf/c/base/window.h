// Reads of neighbouring words, as on a stack, from one copy. A call costs more than its bytes do.
#pragma once
#include "base/kernel.h"

// It divides a page, so a window can be read whenever a word in it can.
#ifdef __bpf__
#define WINDOW_BYTES 2048
#else
// User space reads through a cache of its own.
#define WINDOW_BYTES 512
#endif

struct window {
	u64 start; // 1 while it is empty
	u64 words[WINDOW_BYTES / sizeof(u64)];
};

INLINE void close_window(struct window *window)
{
	window->start = 1;
}

// Returns 0 on success.
INLINE long read_through(struct window *window, u64 *word, u64 address)
{
	u64 start = address & ~(u64)(WINDOW_BYTES - 1), offset = address;

	if (address % sizeof(u64))
		return read_user(word, sizeof *word, address);
	if (start != window->start) {
		close_window(window);
		if (read_user(window->words, WINDOW_BYTES, start))
			return -1;
		window->start = start;
	}
	OPAQUE(offset);
	*word = *(u64 *)((u8 *)window->words + (offset & (WINDOW_BYTES - sizeof(u64))));
	return 0;
}
