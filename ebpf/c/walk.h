// The loop that drives the step function over a live user stack.
#pragma once
#include "interpreters.h"
#include "rule_cache.h"
#include "tables.h"

struct memory;
#define read_memory(memory, to, bytes, address) read_user(to, bytes, address)
#define read_word(memory, word, address) read_through((struct window *)(memory), word, address)
#include "step.h"

// Says whether the recipe is still in the store.
GLOBAL int begin_hotspot(u64 key)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state || !load_recipe(key))
		return 0;
	begin_script_stack(script, &state->header);
	state->language = LANGUAGE_JAVA;
	return 1;
}

INLINE int in_mapping(const struct scratch *state)
{
	return state->mapping.start <= state->regs.pc && state->regs.pc < state->mapping.end;
}

// Apart, since the saved registers would take the stack that the steps of a JIT need.
GLOBAL int leave_signal_frame(void)
{
	struct scratch *state = this_cpu();

	return state ? step_over_signal(0, &state->regs) : OUTCOME_MISS;
}

#define HAS_RULE (-1)

// Loads the rule for the current frame. Where there is none to load, it takes the whole step.
INLINE int find_rule(struct scratch *state)
{
	if (!(in_mapping(state) || (load_mapping() && in_mapping(state))))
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
	case STEPPER_HOTSPOT: {
		if (state->language != LANGUAGE_JAVA && !begin_hotspot(state->mapping.bias))
			return OUTCOME_MISS;
		*next_frame(state) = state->regs.pc;

		int outcome = step_over_hotspot();

		state->header.user_frames++;
		return outcome;
	}
	case STEPPER_FRAME_POINTER:
		state->rule.kind = RULE_FRAME_POINTER;
		break;
	default:
		state->rule.kind = RULE_END;
		state->rule.operand = OUTCOME_UNREADABLE_FILE;
	}
	return HAS_RULE;
}

// Records the current frame and moves to its caller.
GLOBAL int walk_frame(void)
{
	struct scratch *state = this_cpu();
	struct cached_rule *cached = state ? cached_rule(rule_tag(state)) : 0;

	if (!state || !cached)
		return OUTCOME_MISS;
	// A leaf is seldom seen twice.
	if (!is_leaf(&state->regs) && cached->tag == rule_tag(state)) {
		state->rule = cached->rule;
	} else {
		int outcome = find_rule(state);

		if (outcome != HAS_RULE)
			return outcome;
		if (!is_leaf(&state->regs))
			cache_rule();
	}
	if (state->language == LANGUAGE_JAVASCRIPT && state->rule.kind == RULE_FRAME_POINTER &&
	    add_v8_frame(state->header.user_frames) != OUTCOME_CONTINUE)
		return OUTCOME_TOO_DEEP;
	*next_frame(state) = frame_address(&state->regs, &state->rule);
	state->header.user_frames++;
	if (state->rule.kind == RULE_SIGNAL)
		return leave_signal_frame();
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
