// After a miss: copies what is left of the stack to the ring, for user space to unwind.
#pragma once
#include "base/state.h"

#define MAX_COPY_BYTES (256 << 10)
// For a stack whose top is unknown: a goroutine's, a fiber's, a signal stack.
#define BLIND_COPY_BYTES (16 << 10)
// Each CPU may copy one byte in this many nanoseconds, about 30 MiB/s, and save up for a burst.
#define NANOSECONDS_PER_BYTE 32
#define MAX_FRAME_POINTER_LINKS 32

// Says whether the budget and the ring have room for this much of a process's memory.
INLINE int spend_allowance(struct scratch *state, s64 bytes)
{
	if (state->copy_allowance < bytes || ring_query(&ring, RING_BYTES_UNREAD) > settings.copy_limit_bytes)
		return 0;
	state->copy_allowance -= bytes;
	return 1;
}

// Returns 0 once the budget or the ring is used up. Pages that are not resident are left out.
GLOBAL int copy_piece(u64 address)
{
	struct scratch *state = this_cpu();
	u8 first_byte;

	if (!state || !spend_allowance(state, PIECE_BYTES))
		return 0;
	if (read_user(&first_byte, 1, address))
		return 1;

	struct stack_piece *piece = ring_reserve(&ring, sizeof *piece, 0);

	if (!piece)
		return 0;
	piece->kind = RECORD_STACK_PIECE;
	piece->cpu = state->header.cpu;
	piece->time = state->header.time;
	piece->address = address;
	if (read_user(piece->bytes, PIECE_BYTES, address))
		ring_discard(piece, RING_NO_WAKEUP);
	else
		ring_submit(piece, RING_NO_WAKEUP);
	return 1;
}

GLOBAL int copy_range(u64 from, u64 to)
{
	from &= ~(u64)(PIECE_BYTES - 1);
	for (int piece = 0; piece < MAX_COPY_BYTES / PIECE_BYTES && from < to; piece++) {
		if (!copy_piece(from))
			return 0;
		from += PIECE_BYTES;
	}
	return 1;
}

// Where the chain of frame pointers leaves the given range for another stack, or 0.
GLOBAL u64 find_other_stack(u64 frame, u64 from, u64 to)
{
	for (int link = 0; link < MAX_FRAME_POINTER_LINKS; link++) {
		u64 next;

		if (read_user(&next, sizeof next, frame))
			return 0;
		if (frame < from || frame >= to)
			return next > frame && next - frame < MAX_COPY_BYTES ? frame : 0;
		frame = next;
	}
	return 0;
}

INLINE void refill_allowance(struct scratch *state)
{
	u64 earned = (state->header.time - state->copy_allowance_time) / NANOSECONDS_PER_BYTE;
	u64 allowance = state->copy_allowance + earned;

	state->copy_allowance = allowance < settings.copy_burst_bytes ? allowance : settings.copy_burst_bytes;
	state->copy_allowance_time = state->header.time;
}

// `top` is the top of the thread's own stack. Says whether the budget allowed the copy.
INLINE int copy_stack(struct scratch *state, u64 top)
{
	// Registers that an epilogue has just popped are still described as saved there.
	u64 from = state->regs.value[REG_STACK] - RED_ZONE_BYTES;
	u64 to = top - from <= 8 * MAX_COPY_BYTES ? top : from + BLIND_COPY_BYTES;

	refill_allowance(state);
	if (!copy_range(from, to))
		return 0;

	// Go's system stack and a signal stack both lead on to another stack.
	u64 other = find_other_stack(state->regs.value[REG_FRAME], from, to);

	if (other && !copy_range(other - RED_ZONE_BYTES, other + BLIND_COPY_BYTES))
		return 0;

	// Frames above a huge buffer, or under another stack, are mostly near the top.
	int is_complete = to - from < MAX_COPY_BYTES - PIECE_BYTES;

	return (is_complete && to == top) || (copy_range(top - BLIND_COPY_BYTES, top) && is_complete);
}
