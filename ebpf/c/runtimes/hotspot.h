// Steps over the frames of HotSpot on x86-64: interpreted, compiled, and those of stubs.
#pragma once
#include "abi/abi.h"

#define CODE_HEAPS 3

struct code_heap {
	u64 start;
	u64 bytes;
	u64 segment_map; // for each segment, how many to go back towards the start of its block
};

// It has the addresses of one JVM, so the mapping of that JVM's code names the configuration.
struct hotspot_offsets {
	u64 code_start, code_bytes, interpreter_start, interpreter_bytes;
	u64 symbol_mask; // the bits of a symbol's first word that never change
	struct code_heap heaps[CODE_HEAPS];
	u16 segment_shift, block_header_bytes;
	u16 blob_name, blob_header_bytes, blob_frame_words, blob_frame_complete, blob_code;
	u16 has_offsets; // from JDK 23, a blob's parts are offsets from it and not addresses
	u16 nmethod_bytes, compile_id, nmethod_stubs, deopt_handler, deopt_handle_handler, original_pc;
	u16 method_constant, constant_bytes, constant_pool, constant_words, constant_code_bytes, constant_name;
	u16 pool_bytes, pool_holder, pool_file, class_file, class_name, symbol_length, symbol_text;
	u16 padding;
};

// The `owner` of a description. That of an nmethod also has its compile id, in the high half.
enum java_code { JAVA_METHOD, JAVA_STUB, JAVA_NMETHOD };

#define JAVA_NO_POSITION 0xffffff

#ifndef LAYOUT_ONLY
#ifdef TARGET_ARM64
#include "scripts/contract.h"

RUNTIME(hotspot) = {};
#else
#include "runtimes/hotspot/frames.h"

// The words of an interpreter's frame, from its frame pointer.
#define CALLER_STACK_SLOT (-8)
#define CALLING_SLOT (-16) // set while it calls other Java code
#define METHOD_SLOT (-24)
#define BYTECODE_SLOT (-64)
#define FIXED_FRAME_BYTES 72

#define BLOB_HEAD_BYTES 192
#define MAX_SEGMENT_HOPS 128
#define FREE_SEGMENT 0xff
#define MAX_FRAME_BYTES (1 << 20)
#define MAX_STUB_FRAME_BYTES 4096
#define SEARCHED_WORDS 64
#define PROLOGUE_BYTES 32
// With a depth: the caller's frame pointer is still in its register.
#define FRAME_POINTER_IS_LIVE 1

// How instructions begin, with their first byte lowest.
enum {
	PUSH_RBP = 0x55,
	POP_RBP = 0x5d,
	RETURN = 0xc3,
	CALL = 0xe8,
	JUMP = 0xe9,
	MOVE_RSP_TO_RBP = 0xec8b48,
	STORE_WORD = 0x8948,	   // mov [...], rbp
	COMPARE_POLL = 0x3b49,	   // cmp rsp, [r15 + ...]
	LOAD_POLL_ADDRESS = 0x8b4d, // mov r10, [r15 + ...]
	JUMP_IF_ABOVE = 0x870f,
	SUBTRACT_FROM_RSP = 0xec8148,
	SUBTRACT_MASK = 0xfffdff, // with an operand of either size
	CALL_REGISTER = 0xd0ff,
	CALL_REGISTER_MASK = 0xf8ff, // with any register
};
// test [r10], eax; ret
#define POLL_AND_RETURN 0xc3028541
#define FOUR_LETTERS(a, b, c, d) ((a) | (b) << 8 | (c) << 16 | (d) << 24)

INLINE int in_code_cache(struct hotspot_offsets *layout, u64 address)
{
	return address - layout->code_start < layout->code_bytes;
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
	state->regs.known = 1 << REG_STACK | 1 << REG_FRAME;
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

// For code on the way into a method, which has no frame. The interpreter and its adapters move the
// arguments, and meanwhile keep the caller's stack pointer in r13 and the return address in rax.
INLINE int leave_entry(struct script_scratch *script, struct scratch *state)
{
	struct registers *regs = &state->regs;
	u64 stack = regs->value[REG_STACK], address = stack_word(stack);

	if (!in_code_cache(HOTSPOT(script), address))
		address = regs->value[RAX];
	return in_code_cache(HOTSPOT(script), address) &&
	       return_to(state, address, regs->value[R13] - stack < MAX_FRAME_BYTES ? regs->value[R13] : stack + 8,
			 regs->value[REG_FRAME]);
}

// Handles a leaf in the interpreter whose frame is not whole: it is being built or taken down.
GLOBAL int leave_partial_frame(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct registers *regs = &state->regs;
	u64 stack = regs->value[REG_STACK], frame = regs->value[REG_FRAME], built = frame - stack;

	if (built < FIXED_FRAME_BYTES && in_code_cache(HOTSPOT(script), stack_word(frame + 8)))
		return return_to(state, stack_word(frame + 8), built ? stack_word(frame + CALLER_STACK_SLOT) : regs->value[R13],
				 stack_word(frame));
	if (regs->value[R13] - stack < MAX_FRAME_BYTES)
		return leave_entry(script, state);
	// On the way out, rbx has the caller's stack pointer, and r13 gets the return address.
	if (regs->value[RBX] - stack >= MAX_FRAME_BYTES || (built < MAX_FRAME_BYTES && !stack_word(frame + CALLING_SLOT)))
		return 0;

	u64 address = in_code_cache(HOTSPOT(script), regs->value[R13]) ? regs->value[R13] : stack_word(stack);

	return in_code_cache(HOTSPOT(script), address) && return_to(state, address, regs->value[RBX], frame);
}

INLINE int step_interpreted(struct script_scratch *script, struct scratch *state)
{
	struct registers *regs = &state->regs;
	// On the way into a method, rbx points to it.
	u64 frame = regs->value[REG_FRAME], method = regs->value[RBX], instruction = 0;
	int has_left = is_leaf(regs) && leave_partial_frame();

	if (!has_left) {
		if (frame - regs->value[REG_STACK] >= MAX_FRAME_BYTES)
			return 0;
		method = stack_word(frame + METHOD_SLOT);
		instruction = stack_word(frame + BYTECODE_SLOT);
		// It is saved only for calls.
		if (is_leaf(regs) && regs->value[R13] - instruction + (1 << 16) < (2 << 16))
			instruction = regs->value[R13];
	}

	int is_method = yield_interpreted_frame(script, state, method, instruction);

	if (!is_method)
		yield_stub_frame(script, state, 0);
	return has_left || (is_method && return_to(state, stack_word(frame + 8), stack_word(frame + CALLER_STACK_SLOT),
						   stack_word(frame)));
}

INLINE int is_stack_growth(u32 instruction)
{
	return (instruction & SUBTRACT_MASK) == SUBTRACT_FROM_RSP;
}

// How far up the stack the return address is at exactly this instruction. `whole` is the answer
// for the body of the code.
GLOBAL u64 depth_at(u64 address, u64 whole, u32 is_in_prologue)
{
	struct script_scratch *script = this_script();

	if (!script || read_user(script->text, PROLOGUE_BYTES + 8, address - PROLOGUE_BYTES))
		return whole;

	u64 next = script->text[PROLOGUE_BYTES / 8], before = script->text[PROLOGUE_BYTES / 8 - 1];
	u8 first = next, last = before >> 56;
	// The poll for a safepoint between `pop rbp` and `ret`, in its two forms.
	int is_in_poll = (last == POP_RBP && ((u16)next == COMPARE_POLL || (u16)next == LOAD_POLL_ADDRESS)) ||
			 ((u16)next == JUMP_IF_ABOVE && (u8)(next >> 48) == RETURN) || (u32)next == POLL_AND_RETURN;

	if (first == RETURN || is_in_poll || (last == POP_RBP && first == JUMP))
		return 0;
	if (first == POP_RBP)
		return 8;
	if (!is_in_prologue)
		return whole;
	if (last == PUSH_RBP || before >> 32 == ((u64)MOVE_RSP_TO_RBP << 8 | PUSH_RBP))
		return 8;
	// C2 makes room first, and then stores the frame pointer.
	if ((u16)next == STORE_WORD)
		return whole | FRAME_POINTER_IS_LIVE;
	for (int offset = 0; offset < PROLOGUE_BYTES - 3; offset++) {
		u8 *code = (u8 *)script->text + offset;

		if (is_stack_growth(code[0] | code[1] << 8 | code[2] << 16))
			return whole;
	}
	return 0;
}

// Seeks the return address of a direct call into the blob, for code that has pushed something.
GLOBAL int return_from_call_into(u64 from, u64 to)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	for (u64 depth = 0; script && state && depth < SEARCHED_WORDS * 8; depth += 8) {
		u64 slot = state->regs.value[REG_STACK] + depth, address = stack_word(slot);

		if (slot == state->regs.value[REG_FRAME])
			break;
		if (in_code_cache(HOTSPOT(script), address)) {
			u64 call = user_word(address - 8);

			if ((u8)(call >> 24) == CALL && address + (s32)(call >> 32) - from <= to - from)
				return return_from_depth(depth | FRAME_POINTER_IS_LIVE);
		}
	}
	return 0;
}

// For a frame that is larger than its blob says, as around a call of the collector.
GLOBAL int return_from_beyond(u64 depth)
{
	for (int word = 1; word < SEARCHED_WORDS; word++) {
		if (return_from_depth(depth + word * 8))
			return 1;
	}
	return 0;
}

INLINE u64 blob_part(struct script_scratch *script, u64 blob, u16 field)
{
	return HOTSPOT(script)->has_offsets ? blob + COPIED(u32, script->object, field) : COPIED(u64, script->object, field);
}

INLINE int step_compiled(struct script_scratch *script, struct scratch *state, u64 blob, u64 whole)
{
	struct hotspot_offsets *layout = HOTSPOT(script);
	struct registers *regs = &state->regs;
	u64 address = regs->pc, depth = whole;

	if (is_leaf(regs)) {
		s64 complete = COPIED(s16, script->object, layout->blob_frame_complete);
		int is_in_prologue = address < blob_part(script, blob, layout->blob_code) + complete;

		depth = depth_at(address, whole, is_in_prologue);
		// A jump into the interpreter, which the method has called.
		if (address >= blob + (u32)user_word(blob + layout->nmethod_stubs) && return_from_depth(0)) {
			yield_stub_frame(script, state, 0);
			return 1;
		}
		address = is_in_prologue || depth != whole ? blob : address;
	} else if (address + 1 == blob_part(script, blob, layout->deopt_handler) ||
		   address + 1 == blob_part(script, blob, layout->deopt_handle_handler)) {
		// The frame is to be deoptimised when its callee returns.
		address = stack_word(regs->value[REG_STACK] + (s32)user_word(blob + layout->original_pc)) - 1;
	}
	yield_compiled_frame(script, state, blob, address - blob);
	// A poll at a return has no frame left when it stops the thread.
	return return_from_depth(depth) || return_from_depth(0) || return_from_depth(whole) || return_from_beyond(whole);
}

// "vtable chunks", the adapters for calls and for method handles, and "InlineCacheBuffer" pass a call on.
INLINE int has_no_frame(u32 name)
{
	return name == FOUR_LETTERS('v', 't', 'a', 'b') || name == FOUR_LETTERS('I', '2', 'C', '/') ||
	       name == FOUR_LETTERS('M', 'e', 't', 'h') || name == FOUR_LETTERS('I', 'n', 'l', 'i');
}

// Whether a call, direct or through a register, has its last byte here.
INLINE int ends_call(u64 address)
{
	u64 code = user_word(address - 7);

	return (u8)(code >> 24) == CALL || (code >> 48 & CALL_REGISTER_MASK) == CALL_REGISTER;
}

INLINE int step_stub(struct script_scratch *script, struct scratch *state, u64 blob, u64 whole)
{
	struct hotspot_offsets *layout = HOTSPOT(script);
	struct registers *regs = &state->regs;
	u64 name = COPIED(u64, script->object, layout->blob_name), frame = regs->value[REG_FRAME];
	int has_size = whole < MAX_FRAME_BYTES;

	if (is_leaf(regs)) {
		if (has_no_frame(user_word(name)))
			return leave_entry(script, state);

		u64 next = user_word(regs->pc);

		if ((u8)next == PUSH_RBP || (u8)next == RETURN || (next & 0xffffff) == MOVE_RSP_TO_RBP)
			return return_from_depth((next & 0xffffff) == MOVE_RSP_TO_RBP ? 8 : 0);
		if (return_from_call_into(blob, regs->pc))
			return 1;
	}
	if (has_size && return_from_depth(whole))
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

	struct hotspot_offsets *layout = HOTSPOT(script);
	u64 address = state->regs.pc, stack = state->regs.value[REG_STACK];
	int has_caller;

	if (address - layout->interpreter_start < layout->interpreter_bytes) {
		has_caller = step_interpreted(script, state);
	} else {
		u64 blob = find_blob(address);

		if (!blob || read_user(script->object, BLOB_HEAD_BYTES, blob))
			return OUTCOME_UNKNOWN_CODE;

		u64 whole = (u64)COPIED(u32, script->object, layout->blob_frame_words) * 8 - 8;

		if (COPIED(u16, script->object, layout->blob_header_bytes) == layout->nmethod_bytes) {
			has_caller = step_compiled(script, state, blob, whole);
		} else {
			yield_stub_frame(script, state, COPIED(u64, script->object, layout->blob_name));
			// The outer frames of a virtual thread are on the heap, and a stub stands in their place.
			if (whole >= MAX_FRAME_BYTES && !is_leaf(&state->regs) && !ends_call(address))
				return OUTCOME_STACK_SWITCH;
			has_caller = step_stub(script, state, blob, whole);
		}
	}
	return has_caller && state->regs.value[REG_STACK] >= stack ? OUTCOME_CONTINUE : OUTCOME_UNREADABLE_STACK;
}

RUNTIME(hotspot) = { .unwind = unwind_hotspot, .describe = describe_hotspot };
#endif
#endif
