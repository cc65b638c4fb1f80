// HotSpot's frames that are half built or have pushed something, on x86-64.
#pragma once
#include "runtimes/hotspot/steps.h"

// The interpreter has its instruction in one. On the way into a method, the other points to that.
#define REG_JAVA_BYTECODE R13
#define REG_JAVA_METHOD RBX

#define SEARCHED_WORDS 64
#define PROLOGUE_BYTES 32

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

	if (built <= HOTSPOT(script)->bytecode_below_frame && in_code_cache(HOTSPOT(script), stack_word(frame + 8)))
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

INLINE int leave_whole_frame(u64 whole)
{
	// A poll at a return has no frame left when it stops the thread.
	return return_from_depth(whole) || return_from_depth(0) || return_from_beyond(whole);
}

INLINE int step_compiled_leaf(struct script_scratch *script, struct scratch *state, u64 blob, u64 whole)
{
	u64 address = state->regs.pc;
	int is_in_prologue = address < end_of_prologue(script, blob);
	u64 depth = depth_at(address, whole, is_in_prologue);

	// A jump into the interpreter, which the method has called.
	if (address >= blob + (u32)user_word(blob + HOTSPOT(script)->nmethod_stubs) && return_from_depth(0)) {
		yield_stub_frame(script, state, 0);
		return 1;
	}
	yield_compiled_frame(script, state, blob, is_in_prologue || depth != whole ? 0 : address - blob);
	return (depth != whole && (return_from_depth(depth) || return_from_depth(0))) || leave_whole_frame(whole);
}

// Moves to the caller if this leaf in a stub has no frame.
INLINE int leave_bare_stub(struct script_scratch *script, struct scratch *state, u64 blob, u32 name)
{
	if (has_no_frame(name))
		return leave_entry(script, state);

	u64 next = user_word(state->regs.pc);

	if ((u8)next == PUSH_RBP || (u8)next == RETURN || (next & 0xffffff) == MOVE_RSP_TO_RBP)
		return return_from_depth((next & 0xffffff) == MOVE_RSP_TO_RBP ? 8 : 0);
	return return_from_call_into(blob, state->regs.pc);
}

// Whether a call, direct or through a register, has its last byte here.
INLINE int ends_call(u64 address)
{
	u64 code = user_word(address - 7);

	return (u8)(code >> 24) == CALL || (code >> 48 & CALL_REGISTER_MASK) == CALL_REGISTER;
}
