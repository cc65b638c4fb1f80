// The steps of step.h that depend on how arm64 lays out its frames.
//
// A frame record may lie anywhere in its frame, so it does not give the caller's stack pointer. After
// a step through one, that register is not known, and its value is only a lower bound.
#pragma once

// The CFA of a frame whose stack pointer is not known, if the rule shows a frame record.
STEP_INLINE int find_cfa_by_record(const struct registers *regs, const struct rule *rule, u64 *cfa)
{
	s64 at = rule->at[TRACKED_FRAME_POINTER];
	u64 place = rule->place[TRACKED_FRAME_POINTER], frame;

	if (rule->base != REG_STACK || (place != PLACE_CFA && place != PLACE_CFA_BASE) ||
	    rule->place[TRACKED_RETURN] != place || rule->at[TRACKED_RETURN] != at + 8 ||
	    !read_register(regs, REG_FRAME, &frame))
		return 0;
	*cfa = frame - at - (place == PLACE_CFA ? rule->cfa_offset : 0);
	return *cfa - regs->value[REG_STACK] <= MAX_GUESSED_FRAME_BYTES;
}

// Go's call into C leaves the goroutine on top of the system stack, and how deep its own stack is.
// Without a goroutine it leaves the stack pointer.
STEP_INLINE int find_go_stack(const struct memory *memory, const struct registers *regs, u64 *stack)
{
	u64 left[2], top;

	if (regs->known == ALL_REGISTERS || read_memory(memory, left, sizeof left, *stack))
		return 0;
	*stack = left[1];
	if (!left[0])
		return 1;
	if (left[1] >> 32 || read_memory(memory, &top, sizeof top, left[0] + GOROUTINE_STACK_TOP))
		return 0;
	*stack = top - left[1];
	return 1;
}

STEP_INLINE int step_over_signal(const struct memory *memory, struct registers *regs)
{
	u64 stack, frame = regs->value[REG_FRAME], record = 0;
	int is_exact = read_register(regs, REG_STACK, &stack);

	if (!is_exact)
		stack = frame - SIGNAL_FRAME_BYTES;
	// The kernel saves them in the order of `struct registers`, with the pc last.
	if (read_memory(memory, regs, sizeof regs->value + sizeof regs->pc, stack + SIGNAL_REGISTERS_OFFSET) ||
	    (!is_exact && (read_word(memory, &record, frame + 8) || record != regs->value[REG_LINK])))
		return OUTCOME_UNREADABLE_STACK;
	regs->known = ALL_REGISTERS;
	return OUTCOME_CONTINUE;
}

STEP_INLINE int step_by_frame_pointer(const struct memory *memory, struct registers *regs)
{
	u64 frame, link[2];

	// Go's record starts a word below the stack pointer.
	if (!read_register(regs, REG_FRAME, &frame) || frame % sizeof frame ||
	    frame + sizeof frame - regs->value[REG_STACK] > MAX_GUESSED_FRAME_BYTES ||
	    read_memory(memory, link, sizeof link, frame) || !is_code_address(WITHOUT_SIGNATURE(link[1])))
		return OUTCOME_NO_UNWIND_INFO;
	regs->value[REG_STACK] = frame + sizeof link;
	regs->value[REG_FRAME] = link[0];
	regs->pc = WITHOUT_SIGNATURE(link[1]) - 1;
	regs->known = REGISTER_BIT(REG_FRAME);
	return OUTCOME_CONTINUE;
}
