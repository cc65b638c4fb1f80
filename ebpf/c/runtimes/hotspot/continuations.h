// Follows a virtual thread through the frames that it has left on the heap, and on to its carrier.
//
// After a yield, HotSpot copies back only the innermost frames. The last of those returns to a stub, the return
// barrier. The others stay in a chain of chunks, laid out as on the stack, except that an interpreter's
// frame has distances in words where it would have addresses.
#pragma once
#include "runtimes/hotspot/steps.h"

// In the record that the carrier has pushed, at the bottom of the frame that enters the virtual thread.
#define ENTRY_CONTINUATION 16
#define MAX_PINS 255
#define MAX_EMPTY_CHUNKS 4
#define MAX_ARGUMENT_BYTES 2048
#define MAX_STUBS_BYTES (64 << 10)
#define STACK_ALIGNMENT 16ULL

#define CONTINUATIONS(script) (&HOTSPOT(script)->continuations)

INLINE u32 user_half(u64 address)
{
	u32 half;

	return read_user(&half, sizeof half, address) ? 0 : half;
}

// The object that a field refers to. `offset` is the variable that says where the field is.
GLOBAL u64 referent(u64 object, u64 offset)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct continuation_variables *variables = CONTINUATIONS(script);
	u64 field = object + user_half(offset);

	if (user_half(variables->reference_bytes) == sizeof(u64))
		return user_word(field);

	u64 narrow = user_half(field);

	return narrow ? user_word(variables->heap_base) + (narrow << user_half(variables->heap_shift) % 64) : 0;
}

// Moves to the frame on the heap that has this stack pointer, and whose callee's links lie at `links`.
INLINE int return_on_heap(struct script_scratch *script, struct scratch *state, u64 links, u64 stack)
{
	u64 address = stack_word(links + 8);

	return in_code_cache(HOTSPOT(script), address) && return_to(state, address, stack, links + 8 * stack_word(links));
}

// Moves to the first frame of the chain that begins with `chunk`, or to the carrier's once the chain has ended.
GLOBAL int enter_chunk(u64 chunk)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct continuation_variables *variables = CONTINUATIONS(script);
	struct hotspot_walk *walk = HOTSPOT_WALK(script);

	for (int skipped = 0; chunk && skipped < MAX_EMPTY_CHUNKS; skipped++) {
		u64 words = chunk + user_half(variables->stack_offset);
		u64 top = words + 8 * (u64)user_half(chunk + user_half(variables->top_offset));

		walk->chunk_end = words + 8 * (u64)user_half(chunk + user_half(variables->bottom_offset));
		walk->next_chunk = chunk = referent(chunk, variables->parent_offset);
		if (walk->chunk_end == words)
			return 0;
		if (top < walk->chunk_end)
			return return_on_heap(script, state, top - LINK_BYTES, top);
	}
	walk->chunk_end = 0;
	return !chunk && return_to(state, user_word(variables->entry_return), walk->entry, 0);
}

// The stubs that copy frames back from the heap move the stack pointer freely, and keep no frame.
INLINE int copies_frames_back(struct script_scratch *script, u64 blob)
{
	u64 variable = CONTINUATIONS(script)->return_barrier, barrier = variable ? user_word(variable) : 0;

	return barrier - blob < MAX_STUBS_BYTES && find_blob(barrier) == blob;
}

// The carrier's frame lies just above the arguments of the last frame that was copied back. `whole` is its depth.
GLOBAL u64 find_entry(u64 stack, u64 whole)
{
	struct script_scratch *script = this_script();

	for (u64 skipped = 0; script && skipped < MAX_ARGUMENT_BYTES; skipped += STACK_ALIGNMENT) {
		u64 entry = (stack + skipped + STACK_ALIGNMENT - 1) & -STACK_ALIGNMENT, word = stack_word(entry + whole);

		// The record ends with a count of pins, and then half of an old word. Together they may look like code.
		if (in_code_cache(HOTSPOT(script), word) && (u32)word > MAX_PINS)
			return entry;
	}
	return 0;
}

INLINE int pass_return_barrier(struct script_scratch *script, struct scratch *state)
{
	struct continuation_variables *variables = CONTINUATIONS(script);
	struct hotspot_walk *walk = HOTSPOT_WALK(script);

	if (!variables->return_barrier || user_word(variables->return_barrier) != state->regs.pc + 1 ||
	    !load_blob(script, user_word(variables->entry_return)))
		return OUTCOME_STACK_SWITCH;
	walk->entry = find_entry(state->regs.value[REG_STACK], whole_depth(script));

	u64 chunk = referent(stack_word(walk->entry + ENTRY_CONTINUATION), variables->tail_offset);

	// A thread that is yielding has its frames in both places for a moment.
	return chunk && enter_chunk(chunk) && state->regs.pc != walk->first_caller ? OUTCOME_CONTINUE : OUTCOME_STACK_SWITCH;
}

INLINE int step_on_heap(struct script_scratch *script, struct scratch *state)
{
	struct hotspot_offsets *layout = HOTSPOT(script);
	struct hotspot_walk *walk = HOTSPOT_WALK(script);
	u64 links = state->regs.value[REG_FRAME], stack, end;

	if (in_interpreter(layout, state->regs.pc)) {
		u64 bytecode = links - layout->bytecode_below_frame;

		if (!yield_interpreted_frame(script, state, stack_word(links + METHOD_SLOT), stack_word(bytecode)))
			return OUTCOME_STACK_SWITCH;
		stack = links + 8 * stack_word(links + CALLER_STACK_SLOT);
		// The next word leads to its first local variable, which lies highest.
		end = links + 8 * stack_word(bytecode + 8) + 8;
	} else {
		u64 blob = load_blob(script, state->regs.pc);

		if (!blob || !is_nmethod(script))
			return OUTCOME_STACK_SWITCH;
		yield_calling_frame(script, state, blob);
		stack = state->regs.value[REG_STACK] + whole_depth(script) + 8;
		links = stack - LINK_BYTES;
		end = stack + LINK_BYTES;
	}

	int has_caller = end >= walk->chunk_end ? enter_chunk(walk->next_chunk) : return_on_heap(script, state, links, stack);

	return has_caller ? OUTCOME_CONTINUE : OUTCOME_STACK_SWITCH;
}
