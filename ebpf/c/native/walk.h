// The loop that drives the step function over a live user stack.
#pragma once
#include "native/rule_cache.h"
#include "native/stack_pointers.h"
#include "scripts/driver.h"

struct memory;
#define read_memory(memory, to, bytes, address) read_user(to, bytes, address)
#define read_word(memory, word, address) read_through((struct window *)(memory), word, address)
#include "native/step.h"

INLINE int in_mapping(const struct scratch *state)
{
	return state->mapping.start <= state->regs.pc && state->regs.pc < state->mapping.end;
}

// This is a separate function because its copy of the registers is large. Inlined, it would push the
// runtimes' hooks over the limit of 512 bytes of stack.
GLOBAL int leave_signal_frame(void)
{
	struct scratch *state = this_cpu();

	return state ? step_over_signal(0, &state->regs) : OUTCOME_MISS;
}

// Loads the rule for the current frame, whose mapping has been loaded and is no runtime's.
INLINE int find_rule(struct scratch *state)
{
	switch (state->mapping.stepper) {
	case STEPPER_ROWS:
		return load_rule(state->regs.pc + state->mapping.bias);
	case STEPPER_FRAME_POINTER:
		state->rule.kind = RULE_FRAME_POINTER;
		return 1;
	default:
		state->rule.kind = RULE_END;
		state->rule.operand = OUTCOME_UNREADABLE_FILE;
		return 1;
	}
}

INLINE void add_native_frame(struct scratch *state, u64 address, u64 stack_pointer)
{
	*next_frame(state) = address;
	state->header.user_frames++;
	note_stack_pointer(state, stack_pointer);
}

// Records the current frame and moves to its caller.
GLOBAL int walk_frame(void)
{
	struct scratch *state = this_cpu();
	struct cached_rule *cached = state ? cached_rule(rule_tag(state)) : 0;

	if (!state || !cached)
		return OUTCOME_MISS;

	u64 stack_pointer = state->regs.value[REG_STACK];
	struct script_scratch *script = 0;

	// A leaf is seldom seen twice.
	if (!is_leaf(&state->regs) && cached->tag == rule_tag(state)) {
		state->rule = cached->rule;
	} else if (!(in_mapping(state) || (load_mapping() && in_mapping(state)))) {
		return OUTCOME_MISS;
	} else if (state->mapping.stepper < STEPPER_RUNTIME) {
		if (!find_rule(state))
			return OUTCOME_MISS;
		if (!is_leaf(&state->regs))
			cache_rule();
	} else if ((script = this_script())) {
		u64 address = state->regs.pc;
		int outcome = unwind_generated_frame(script, state);

		if (outcome == OUTCOME_MISS)
			return outcome;
		if (outcome != OUTCOME_BY_FRAME_POINTER) {
			add_native_frame(state, address, stack_pointer);
			if (state->mapping.names_config)
				name_yielded_frame(script, state);
			return outcome;
		}
		state->rule.kind = RULE_FRAME_POINTER;
	}
	if (state->visiting_config != NO_CONFIG && state->rule.kind == RULE_FRAME_POINTER && (script = this_script())) {
		if (visit_frame(script, state, stack_pointer) != OUTCOME_CONTINUE)
			return OUTCOME_TOO_DEEP;
		name_yielded_frame(script, state);
	}
	add_native_frame(state, frame_address(&state->regs, &state->rule), stack_pointer);
	if (state->rule.kind == RULE_SIGNAL)
		return leave_signal_frame();
	return step((struct memory *)&state->stack, &state->regs, &state->rule);
}

GLOBAL int walk_native_stack(void)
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
