// What the steps of HotSpot and V8 share.
#pragma once
#include "scripts.h"

// 0 if it cannot be read. In user space the stack is a copy, and all other memory is live.
#ifdef __bpf__
GLOBAL u64 stack_word(u64 address)
{
	struct scratch *state = this_cpu();
	u64 word;

	return state && !read_through(&state->stack, &word, address) ? word : 0;
}
#else
static u64 stack_word(u64 address);
#endif

INLINE int has_room_for_frames(struct script_scratch *script)
{
	return script->header.count < MAX_SCRIPT_FRAMES - 1;
}

INLINE u32 anchored(u32 anchor, u32 flags)
{
	return anchor << ANCHOR_SHIFT | flags;
}
