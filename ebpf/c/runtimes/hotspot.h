// Steps over the frames of HotSpot: interpreted, compiled, and those of stubs.
#pragma once
#include "abi/abi.h"

#define CODE_HEAPS 3

struct code_heap {
	u64 start;
	u64 bytes;
	u64 segment_map; // for each segment, how many to go back towards the start of its block
};

// The addresses of the variables that lead to a virtual thread's frames on the heap. The JVM sets some only when it
// starts its first such thread. All are 0 if its symbols lack any.
struct continuation_variables {
	u64 return_barrier, entry_return;
	u64 tail_offset, parent_offset, top_offset, bottom_offset, stack_offset;
	u64 reference_bytes, heap_base, heap_shift;
};

// It has the addresses of one JVM, so the mapping of that JVM's code names the configuration.
struct hotspot_offsets {
	u64 code_start, code_bytes, interpreter_start, interpreter_bytes;
	u64 symbol_mask; // the bits of a symbol's first word that never change
	struct code_heap heaps[CODE_HEAPS];
	struct continuation_variables continuations;
	u16 segment_shift, block_header_bytes;
	u16 blob_name, blob_header_bytes, blob_frame_words, blob_frame_complete, blob_code;
	u16 has_offsets; // from JDK 23, a blob's parts are offsets from it and not addresses
	u16 nmethod_bytes, compile_id, nmethod_stubs, deopt_handler, deopt_handle_handler, original_pc;
	u16 method_constant, constant_bytes, constant_pool, constant_words, constant_code_bytes, constant_name;
	u16 pool_bytes, pool_holder, pool_file, class_file, class_name, symbol_length, symbol_text;
	u16 bytecode_below_frame; // where an interpreter's frame has the address of its instruction
	u16 is_sender_in_x19; // on arm64, from JDK 19
	u16 padding[3];
};

// The `owner` of a description. That of an nmethod also has its compile id, in the high half.
enum java_code { JAVA_METHOD, JAVA_STUB, JAVA_NMETHOD };

#define JAVA_NO_POSITION 0xffffff

#ifndef LAYOUT_ONLY
#include "runtimes/hotspot/continuations.h"
#ifdef TARGET_ARM64
#include "runtimes/hotspot/arm64.h"
#else
#include "runtimes/hotspot/x86_64.h"
#endif

#define MAX_STUB_FRAME_BYTES 4096

INLINE int step_interpreted(struct script_scratch *script, struct scratch *state)
{
	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME], method = regs->value[REG_JAVA_METHOD], instruction = 0;
	int has_left = is_leaf(regs) && leave_partial_frame();

	if (!has_left) {
		if (frame - regs->value[REG_STACK] >= MAX_FRAME_BYTES)
			return 0;
		method = stack_word(frame + METHOD_SLOT);
		instruction = stack_word(frame - HOTSPOT(script)->bytecode_below_frame);
		// It is saved only for calls.
		if (is_leaf(regs) && regs->value[REG_JAVA_BYTECODE] - instruction + (1 << 16) < (2 << 16))
			instruction = regs->value[REG_JAVA_BYTECODE];
	}

	int is_method = yield_interpreted_frame(script, state, method, instruction);

	if (!is_method)
		yield_stub_frame(script, state, 0);
	if (has_left || !is_method)
		return has_left;

	// On arm64 a callee takes over the room that an interpreted caller has not used.
	u64 stack = stack_word(frame + CALLER_STACK_SLOT);

	return return_to(state, stack_word(frame + 8), stack > frame ? stack : frame + LINK_BYTES, stack_word(frame));
}

INLINE int step_compiled(struct script_scratch *script, struct scratch *state, u64 blob, u64 whole)
{
	if (is_leaf(&state->regs))
		return step_compiled_leaf(script, state, blob, whole);
	yield_calling_frame(script, state, blob);
	if (!leave_whole_frame(whole))
		return 0;
	if (!script->count)
		HOTSPOT_WALK(script)->first_caller = state->regs.pc;
	return 1;
}

INLINE int step_stub(struct script_scratch *script, struct scratch *state, u64 blob, u64 whole)
{
	struct registers *regs = &state->regs;
	u64 name = COPIED(u64, script->object, HOTSPOT(script)->blob_name), frame = regs->value[REG_FRAME];

	yield_stub_frame(script, state, name);
	if (is_leaf(regs)) {
		u32 letters = user_word(name);

		if (leave_bare_stub(script, state, blob, letters))
			return 1;
		if (has_no_frame(letters))
			return 0;
	}
	if (whole < MAX_FRAME_BYTES && return_from_depth(whole))
		return 1;

	// The barrier at a method's entry pushes -1 before it builds its frame.
	u64 slot = frame + (stack_word(frame + 8) == -1ULL ? 16 : 8), address = stack_word(slot);

	return frame - regs->value[REG_STACK] < MAX_STUB_FRAME_BYTES && address &&
	       return_to(state, address, slot + 8, stack_word(frame));
}

GLOBAL int unwind_hotspot(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return OUTCOME_UNKNOWN_CODE;

	u64 address = state->regs.pc, stack = state->regs.value[REG_STACK], blob;
	int has_caller;

	if (HOTSPOT_WALK(script)->chunk_end)
		return step_on_heap(script, state);
	if (in_interpreter(HOTSPOT(script), address)) {
		has_caller = step_interpreted(script, state);
	} else if (!(blob = load_blob(script, address))) {
		return OUTCOME_UNKNOWN_CODE;
	} else if (is_nmethod(script)) {
		has_caller = step_compiled(script, state, blob, whole_depth(script));
	} else if (whole_depth(script) >= MAX_FRAME_BYTES && !is_leaf(&state->regs) && !ends_call(address)) {
		// Nothing has called from here, so it stands in for a return address, and gets no name.
		add_script_frame(script, 0, 0, 0);
		return pass_return_barrier(script, state);
	} else if (copies_frames_back(script, blob)) {
		yield_stub_frame(script, state, COPIED(u64, script->object, HOTSPOT(script)->blob_name));
		return OUTCOME_STACK_SWITCH;
	} else {
		has_caller = step_stub(script, state, blob, whole_depth(script));
	}
	return has_caller && state->regs.value[REG_STACK] >= stack ? OUTCOME_CONTINUE : OUTCOME_UNREADABLE_STACK;
}

RUNTIME(hotspot) = { .unwind = unwind_hotspot, .describe = describe_hotspot };
#endif
