// Steps over YJIT's code, which has no unwind rules. However many Ruby calls deep it is, it has one native frame.
#pragma once
#include "scripts/contract.h"

#define MAX_YJIT_FRAME_BYTES 192

// The mapping's `bias` and `extent` give the interpreter's own code.
INLINE int is_in_interpreter(struct scratch *state, u64 address)
{
	return address - state->mapping.bias < state->mapping.extent;
}

#ifdef TARGET_ARM64
// The frame starts with a record. Where the interpreter has called, that also gives the stack pointer.
GLOBAL int unwind_yjit(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return OUTCOME_BY_FRAME_POINTER;

	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME];

	if (!(regs->known & REGISTER_BIT(REG_FRAME)) || frame + 8 - regs->value[REG_STACK] > 1 << 20)
		return OUTCOME_BY_FRAME_POINTER;

	u64 address = WITHOUT_SIGNATURE(stack_word(frame + 8));

	if (!is_in_interpreter(state, address))
		return OUTCOME_BY_FRAME_POINTER;
	regs->value[REG_STACK] = frame + 16;
	regs->value[REG_FRAME] = stack_word(frame);
	regs->pc = address - 1;
	regs->known = REGISTER_BIT(REG_FRAME) | REGISTER_BIT(REG_STACK);
	return OUTCOME_CONTINUE;
}
#else
// The frame has a return into the interpreter, three saved registers (rbx last, after two pushes of the
// frame pointer if it keeps one), and what it has pushed around a call. None of those is a code address.
GLOBAL int unwind_yjit(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return OUTCOME_BY_FRAME_POINTER;

	struct registers *regs = &state->regs;
	// The stack is aligned to 16 bytes before a call.
	u64 slot = regs->value[REG_STACK] | 8;

	for (int pair = 0; pair < MAX_YJIT_FRAME_BYTES / 16; pair++, slot += 16) {
		u64 address = stack_word(slot);

		if (!is_in_interpreter(state, address))
			continue;

		int has_frame_pointer = regs->value[REG_FRAME] == slot - 8;
		u64 saved_base = slot - (has_frame_pointer ? 40 : 24);

		if (has_frame_pointer)
			regs->value[REG_FRAME] = stack_word(slot - 8);
		if (saved_base >= regs->value[REG_STACK])
			regs->value[REG_BASE] = stack_word(saved_base);
		regs->value[REG_STACK] = slot + 8;
		regs->pc = address - 1;
		regs->known &= REGISTER_BIT(REG_STACK) | REGISTER_BIT(REG_FRAME) | REGISTER_BIT(REG_BASE);
		return OUTCOME_CONTINUE;
	}
	return OUTCOME_BY_FRAME_POINTER;
}
#endif
