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

STEP_INLINE int step_by_frame_pointer(const struct memory *memory, struct registers *regs)
{
	u64 frame, link[2];

	if (!read_register(regs, REG_FRAME, &frame) || frame % sizeof frame ||
	    frame - regs->value[REG_STACK] > MAX_GUESSED_FRAME_BYTES ||
	    read_memory(memory, link, sizeof link, frame) || !is_code_address(link[1]))
		return OUTCOME_NO_UNWIND_INFO;
	regs->value[REG_STACK] = frame + sizeof link;
	regs->value[REG_FRAME] = link[0];
	regs->pc = link[1] - 1;
	regs->known = 1 << REG_STACK | 1 << REG_FRAME;
	return OUTCOME_CONTINUE;
}
