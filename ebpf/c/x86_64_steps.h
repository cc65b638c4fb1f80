// The steps of step.h that depend on how x86-64 lays out its frames.
#pragma once

#define MAX_YJIT_FRAME_BYTES 192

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

// YJIT's code has no unwind rules. However many Ruby calls deep it is, it has one native frame: a
// return into the interpreter, three saved registers (rbx last, after two pushes of the frame
// pointer if it keeps one), and what it has pushed around a call. None of those is a code address.
STEP_INLINE int step_over_yjit(const struct memory *memory, struct registers *regs, u64 code, u64 code_bytes)
{
	// The stack is aligned to 16 bytes before a call.
	u64 slot = regs->value[REG_STACK] | 8, word;

	for (int pair = 0; pair < MAX_YJIT_FRAME_BYTES / 16; pair++, slot += 16) {
		if (read_memory(memory, &word, sizeof word, slot))
			break;
		if (word - code >= code_bytes)
			continue;

		int has_frame_pointer = regs->value[REG_FRAME] == slot - 8;
		u64 saved_base = slot - (has_frame_pointer ? 40 : 24);

		if (has_frame_pointer)
			read_memory(memory, &regs->value[REG_FRAME], sizeof word, slot - 8);
		if (saved_base >= regs->value[REG_STACK])
			read_memory(memory, &regs->value[REG_BASE], sizeof word, saved_base);
		regs->value[REG_STACK] = slot + 8;
		regs->pc = word - 1;
		regs->known &= 1 << REG_STACK | 1 << REG_FRAME | 1 << REG_BASE;
		return OUTCOME_CONTINUE;
	}
	return step_by_frame_pointer(memory, regs);
}
