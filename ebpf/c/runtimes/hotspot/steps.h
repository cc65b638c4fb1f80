// What the steps through HotSpot's code share, on any machine.
#pragma once
#include "runtimes/hotspot/frames.h"

// The words of an interpreter's frame, from its frame pointer.
#define CALLER_STACK_SLOT (-8)
#define CALLING_SLOT (-16) // set while it calls other Java code
#define METHOD_SLOT (-24)

#define BLOB_HEAD_BYTES 192
#define MAX_SEGMENT_HOPS 128
#define FREE_SEGMENT 0xff
#define MAX_FRAME_BYTES (1 << 20)
// A return address and a frame pointer.
#define LINK_BYTES 16
// With a depth: the caller's frame pointer is still in its register.
#define FRAME_POINTER_IS_LIVE 1
#define FOUR_LETTERS(a, b, c, d) ((a) | (b) << 8 | (c) << 16 | (d) << 24)

INLINE int in_code_cache(struct hotspot_offsets *layout, u64 address)
{
	return address - layout->code_start < layout->code_bytes;
}

INLINE int in_interpreter(struct hotspot_offsets *layout, u64 address)
{
	return address - layout->interpreter_start < layout->interpreter_bytes;
}

GLOBAL u64 find_blob(u64 address)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct hotspot_offsets *layout = HOTSPOT(script);
	u64 start = 0, map = 0;

	for (int index = 0; index < CODE_HEAPS; index++) {
		if (address - layout->heaps[index].start < layout->heaps[index].bytes)
			start = layout->heaps[index].start, map = layout->heaps[index].segment_map;
	}

	u64 segment = (address - start) >> layout->segment_shift;

	for (int hop = 0; hop < MAX_SEGMENT_HOPS; hop++) {
		u8 back;

		if (read_user(&back, 1, map + segment) || back == FREE_SEGMENT)
			break;
		if (!back)
			return start + (segment << layout->segment_shift) + layout->block_header_bytes;
		segment -= back;
	}
	return 0;
}

INLINE int return_to(struct scratch *state, u64 address, u64 stack, u64 frame)
{
	state->regs.value[REG_STACK] = stack;
	state->regs.value[REG_FRAME] = frame;
	state->regs.pc = address - 1;
	state->regs.known = REGISTER_BIT(REG_STACK) | REGISTER_BIT(REG_FRAME);
	return 1;
}

// Moves to the caller if an address in the code cache lies `depth` bytes up the stack.
GLOBAL int return_from_depth(u64 depth)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 slot = state->regs.value[REG_STACK] + (depth & ~FRAME_POINTER_IS_LIVE), address = read_stack_word(state, slot);
	int is_live = !depth || depth & FRAME_POINTER_IS_LIVE;

	return in_code_cache(HOTSPOT(script), address) &&
	       return_to(state, address, slot + 8, is_live ? state->regs.value[REG_FRAME] : read_stack_word(state, slot - 8));
}

INLINE u64 blob_part(struct script_scratch *script, u64 blob, u16 field)
{
	return HOTSPOT(script)->has_offsets ? blob + COPIED(u32, script->object, field) : COPIED(u64, script->object, field);
}

// Copies the head of the blob around `address` to `object`. Returns the blob, or 0.
INLINE u64 load_blob(struct script_scratch *script, u64 address)
{
	u64 blob = find_blob(address);

	return blob && !read_user(script->object, BLOB_HEAD_BYTES, blob) ? blob : 0;
}

// How far up the stack the return address is, in the body of the loaded blob. It is huge if the blob does not say.
INLINE u64 whole_depth(struct script_scratch *script)
{
	return (u64)COPIED(u32, script->object, HOTSPOT(script)->blob_frame_words) * 8 - 8;
}

INLINE int is_nmethod(struct script_scratch *script)
{
	return COPIED(u16, script->object, HOTSPOT(script)->blob_header_bytes) == HOTSPOT(script)->nmethod_bytes;
}

INLINE u64 end_of_prologue(struct script_scratch *script, u64 blob)
{
	return blob_part(script, blob, HOTSPOT(script)->blob_code) + COPIED(s16, script->object, HOTSPOT(script)->blob_frame_complete);
}

// For a frame of the loaded nmethod that has made a call.
INLINE void yield_calling_frame(struct script_scratch *script, struct scratch *state, u64 blob)
{
	struct hotspot_offsets *layout = HOTSPOT(script);
	u64 address = state->regs.pc;

	// The frame is to be deoptimised when its callee returns.
	if (address + 1 == blob_part(script, blob, layout->deopt_handler) ||
	    address + 1 == blob_part(script, blob, layout->deopt_handle_handler))
		address = stack_word(state->regs.value[REG_STACK] + (s32)user_word(blob + layout->original_pc)) - 1;
	yield_compiled_frame(script, state, blob, address - blob);
}

// "vtable chunks", the adapters for calls and for method handles, and "InlineCacheBuffer" pass a call on.
INLINE int has_no_frame(u32 name)
{
	return name == FOUR_LETTERS('v', 't', 'a', 'b') || name == FOUR_LETTERS('I', '2', 'C', '/') ||
	       name == FOUR_LETTERS('M', 'e', 't', 'h') || name == FOUR_LETTERS('I', 'n', 'l', 'i');
}
