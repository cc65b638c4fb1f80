// Tells user space where each native frame lies, so that it can put script frames among them.
#pragma once
#include "base/state.h"

struct stack_pointers {
	struct stack_pointers_header header;
	u32 of_frame[MAX_USER_FRAMES];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct stack_pointers, SCRATCH_LEVELS, 0);
} stack_pointers SECTION(".maps");

// From the first frame for which a runtime needs them, so that other processes pay nothing.
INLINE void note_stack_pointer(struct scratch *state, u64 stack_pointer)
{
	struct stack_pointers *list = state->needs_stack_pointers ? array_entry(&stack_pointers, scratch_level()) : 0;
	u64 count = state->stack_pointer_count;

	OPAQUE(count);
	if (list && count < MAX_USER_FRAMES) {
		list->of_frame[count] = stack_pointer;
		state->stack_pointer_count = count + 1;
	}
}

INLINE void send_stack_pointers(struct scratch *state)
{
	struct stack_pointers *list = state->stack_pointer_count ? array_entry(&stack_pointers, scratch_level()) : 0;
	u64 bytes = sizeof list->header + (u64)state->stack_pointer_count * sizeof(u32);

	if (!list)
		return;
	list->header = (struct stack_pointers_header){ .kind = RECORD_STACK_POINTERS, .cpu = state->header.cpu, .time = state->header.time };
	OPAQUE(bytes);
	if (bytes <= sizeof *list)
		ring_output(&ring, list, bytes, RING_NO_WAKEUP);
}
