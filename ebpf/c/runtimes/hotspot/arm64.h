// HotSpot's frames that are half built or have pushed something, on arm64.
//
// Until a leaf has saved its return address, and once it has loaded that again, it is in the link register.
#pragma once
#include "runtimes/hotspot/steps.h"

// The interpreter has its instruction in one. On the way into a method, the other points to that.
#define REG_JAVA_BYTECODE 22
#define REG_JAVA_METHOD 12

// How many instructions are read before a leaf's, and from it on.
#define PROLOGUE_INSTRUCTIONS 24
#define EPILOGUE_INSTRUCTIONS 8

#define RETURN 0xd65f03c0
#define PUSH_RECORD 0xa9bf7bfd	     // stp x29, x30, [sp, #-16]!
#define POP_RECORD 0xa8c17bfd	     // ldp x29, x30, [sp], #16
#define SET_FRAME_POINTER 0x910003fd // mov x29, sp
#define DROP_PAIR 0x910043ff	     // add sp, sp, #16
#define IS_PAIR_POP(word) (((word) & 0xffff83e0) == 0xa8c103e0)
#define IS_RECORD_STORE(word) (((word) & 0xffc07fff) == 0xa9007bfd)
#define IS_RECORD_LOAD(word) (((word) & 0xffc07fff) == 0xa9407bfd)
#define IS_STACK_GROWTH(word) (((word) & 0xff8003ff) == 0xd10003ff)
#define IS_STACK_RELEASE(word) (((word) & 0xff8003ff) == 0x910003ff)
#define IS_GROWTH_BY_REGISTER(word) (((word) & 0xffe003ff) == 0xcb2003ff)
// Any 64-bit addition or subtraction that writes the stack pointer.
#define SETS_STACK(word) (((word) & 0xbf80001f) == 0x9100001f || ((word) & 0xbfe0001f) == 0x8b20001f)
#define IS_CALL(word) (((word) & 0xfc000000) == 0x94000000 || ((word) & 0xfffffc1f) == 0xd63f0000)
#define IS_JUMP_OR_CALL(word) (((word) & 0x7c000000) == 0x14000000 || ((word) & 0xfe000000) == 0xd6000000)

INLINE u32 amount_of(u32 addition)
{
	return (addition >> 10 & 0xfff) << (addition >> 22 & 1) * 12;
}

INLINE int return_by_link(struct script_scratch *script, struct scratch *state, u64 stack)
{
	u64 link = state->regs.value[REG_LINK];

	return in_code_cache(HOTSPOT(script), link) && return_to(state, link, stack, state->regs.value[REG_FRAME]);
}

// The interpreter and its adapters move the arguments, and meanwhile keep the caller's stack pointer in a register.
INLINE int leave_entry(struct script_scratch *script, struct scratch *state)
{
	u64 stack = state->regs.value[REG_STACK], older = state->regs.value[13], newer = state->regs.value[19];
	u64 sender = HOTSPOT(script)->is_sender_in_x19 ? newer : older;

	return return_by_link(script, state, sender - stack < MAX_FRAME_BYTES ? sender : stack);
}

// Handles a leaf in the interpreter whose frame is not whole. If its caller is interpreted too, the frame pointer
// is that caller's, which then stands for the leaf.
GLOBAL int leave_partial_frame(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 frame = state->regs.value[REG_FRAME];
	int is_own = frame - state->regs.value[REG_STACK] < MAX_FRAME_BYTES && !stack_word(frame + CALLING_SLOT);

	return !is_own && !in_interpreter(HOTSPOT(script), state->regs.value[REG_LINK]) && leave_entry(script, state);
}

// What a prologue has built so far, or an epilogue has yet to take down. Both say so in one word.
#define HAS_RECORD 1 // beside the bytes: the top of those holds the return address
#define IN_BODY (-1ULL)

GLOBAL u64 built_by_prologue(u64 address, u64 start)
{
	struct script_scratch *script = this_script();
	u64 bytes = 0, has_record = 0;

	if (!script || read_user(script->text, PROLOGUE_INSTRUCTIONS * 4, address - PROLOGUE_INSTRUCTIONS * 4))
		return IN_BODY;
	for (int back = 1; back <= PROLOGUE_INSTRUCTIONS && address - back * 4 >= start; back++) {
		u32 word = ((u32 *)script->text)[PROLOGUE_INSTRUCTIONS - back];

		if (IS_GROWTH_BY_REGISTER(word))
			return IN_BODY;
		if (word == PUSH_RECORD)
			return bytes + LINK_BYTES + HAS_RECORD;
		has_record |= IS_RECORD_STORE(word);
		bytes += IS_STACK_GROWTH(word) ? amount_of(word) : 0;
		OPAQUE(has_record);
		OPAQUE(bytes);
	}
	return bytes | has_record;
}

// Follows the instructions up to a return. A conditional branch leaves the frame as it is.
GLOBAL u64 left_for_epilogue(u64 address)
{
	struct script_scratch *script = this_script();
	u64 bytes = 0, has_record = 0;

	if (!script || read_user(script->text, EPILOGUE_INSTRUCTIONS * 4, address))
		return IN_BODY;
	for (int index = 0; index < EPILOGUE_INSTRUCTIONS; index++) {
		u32 word = ((u32 *)script->text)[index];

		if (word == RETURN)
			return bytes | has_record;
		if (IS_STACK_RELEASE(word))
			bytes += amount_of(word);
		else if (IS_JUMP_OR_CALL(word) || SETS_STACK(word))
			break;
		bytes += IS_PAIR_POP(word) ? LINK_BYTES : 0;
		has_record |= word == POP_RECORD || IS_RECORD_LOAD(word);
		OPAQUE(has_record);
		OPAQUE(bytes);
	}
	return IN_BODY;
}

INLINE int leave_what_is_built(struct script_scratch *script, struct scratch *state, u64 built)
{
	return built & HAS_RECORD ? return_from_depth(built - HAS_RECORD - 8) :
				    return_by_link(script, state, state->regs.value[REG_STACK] + built);
}

INLINE int leave_whole_frame(u64 whole)
{
	struct scratch *state = this_cpu();
	// Around a call of the JVM's own code, two words are pushed.
	u32 next = state ? user_word(state->regs.pc + !is_leaf(&state->regs)) : 0;

	return return_from_depth(whole + (next == DROP_PAIR || IS_PAIR_POP(next) ? LINK_BYTES : 0));
}

INLINE int step_compiled_leaf(struct script_scratch *script, struct scratch *state, u64 blob, u64 whole)
{
	u64 address = state->regs.pc, start = blob_part(script, blob, HOTSPOT(script)->blob_code), built = 0;

	if (whole < MAX_FRAME_BYTES)
		built = address < end_of_prologue(script, blob) ? built_by_prologue(address, start) : left_for_epilogue(address);
	yield_compiled_frame(script, state, blob, built == IN_BODY || built == whole + 8 + HAS_RECORD ? address - blob : 0);
	return built == IN_BODY ? leave_whole_frame(whole) : leave_what_is_built(script, state, built);
}

// Moves to the caller if this leaf in a stub has no frame.
INLINE int leave_bare_stub(struct script_scratch *script, struct scratch *state, u64 blob, u32 name)
{
	struct registers *regs = &state->regs;

	if (name == FOUR_LETTERS('I', '2', 'C', '/'))
		return leave_entry(script, state);
	if (has_no_frame(name))
		return return_by_link(script, state, regs->value[REG_STACK]);
	if ((u32)user_word(regs->pc) == SET_FRAME_POINTER)
		return return_from_depth(8);

	u64 built = left_for_epilogue(regs->pc), link = regs->value[REG_LINK];

	if (built != IN_BODY)
		return leave_what_is_built(script, state, built);
	// Any call that the stub has made has left an address of its own in the link register.
	return stack_word(regs->value[REG_FRAME] + 8) != link && find_blob(link) != blob &&
	       return_by_link(script, state, regs->value[REG_STACK]);
}

// Whether a call has its last byte here.
INLINE int ends_call(u64 address)
{
	u32 word = user_word(address - 3);

	return IS_CALL(word);
}
