// The loop that drives the step function over a live user stack.
#pragma once
#include "tables.h"

struct memory;
#define read_memory(memory, to, bytes, address) read_user(to, bytes, address)
#define read_word(memory, word, address) read_through((struct window *)(memory), word, address)
#include "step.h"

INLINE int in_mapping(const struct scratch *state)
{
	return state->mapping.start <= state->regs.pc && state->regs.pc < state->mapping.end;
}

// Records the current frame and moves to its caller.
GLOBAL int walk_frame(void)
{
	struct scratch *state = this_cpu();

	if (!state || !(in_mapping(state) || (load_mapping() && in_mapping(state))))
		return OUTCOME_MISS;

	switch (state->mapping.stepper) {
	case STEPPER_ROWS:
		if (!load_rule(state->regs.pc + state->mapping.bias))
			return OUTCOME_MISS;
		break;
	case STEPPER_YJIT:
		*next_frame(state) = state->regs.pc;
		state->header.user_frames++;
		return step_over_yjit(0, &state->regs, state->mapping.bias, state->mapping.interpreter_bytes);
	case STEPPER_FRAME_POINTER:
		state->rule.kind = RULE_FRAME_POINTER;
		break;
	default:
		state->rule.kind = RULE_END;
		state->rule.operand = OUTCOME_UNREADABLE_FILE;
	}
	*next_frame(state) = frame_address(&state->regs, &state->rule);
	state->header.user_frames++;
	return step((struct memory *)&state->stack, &state->regs, &state->rule);
}

GLOBAL int walk_user_stack(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return OUTCOME_MISS;
	open_mapping_list(state);
	close_window(&state->stack);
	for (int depth = 0; depth < MAX_USER_FRAMES; depth++) {
		int outcome = walk_frame();

		if (outcome != OUTCOME_CONTINUE)
			return outcome;
	}
	return OUTCOME_TOO_DEEP;
}
