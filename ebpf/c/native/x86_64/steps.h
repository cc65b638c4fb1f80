// The steps of step.h that depend on how x86-64 lays out its frames.
#pragma once

STEP_INLINE int step_over_signal(const struct memory *memory, struct registers *regs)
{
	struct signal_registers saved;

	if (read_memory(memory, &saved, sizeof saved, regs->value[REG_STACK] + SIGNAL_REGISTERS_OFFSET))
		return OUTCOME_UNREADABLE_STACK;
	LOAD_REGISTERS(regs, &saved);
	return OUTCOME_CONTINUE;
}

#define MAX_KEPT_FRAME_BYTES (64 << 10)

// Assembly such as OpenSSL's keeps its CFA across a call in a register that any callee may change, since it knows
// that its own do not. So the value from the leaf still holds, if it points into a frame just above.
STEP_INLINE int is_kept_by_callees(const struct registers *regs, const struct rule *rule, u64 value)
{
	return CALLER_SAVED_REGISTERS >> (rule->base % REGISTER_COUNT) & 1 && rule->kind == RULE_OFFSET &&
	       value - regs->value[REG_STACK] < MAX_KEPT_FRAME_BYTES;
}

STEP_INLINE int step_by_frame_pointer(const struct memory *memory, struct registers *regs)
{
	u64 frame, link[2];

	if (!read_register(regs, REG_FRAME, &frame) || frame % sizeof frame ||
	    frame - regs->value[REG_STACK] > MAX_GUESSED_FRAME_BYTES ||
	    read_word(memory, &link[0], frame) || read_word(memory, &link[1], frame + sizeof frame) || !is_code_address(link[1]))
		return OUTCOME_NO_UNWIND_INFO;
	regs->value[REG_STACK] = frame + sizeof link;
	regs->value[REG_FRAME] = link[0];
	regs->pc = link[1] - 1;
	regs->known = 1 << REG_STACK | 1 << REG_FRAME;
	return OUTCOME_CONTINUE;
}
