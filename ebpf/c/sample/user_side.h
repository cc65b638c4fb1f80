// The user side of a sample: native frames, a copy of the stack after a miss, and script frames.
// It reads nothing of the kernel's, so the replay tests run it too.
#pragma once
#include "native/stack_copy.h"
#include "native/walk.h"

#if WITH_EVENTS
#include "scripts/call_probes.h"
#else
#define walk_probed_stack() ((void)0)
#endif

// Says whether a runtime's frames are to be followed beyond where the native walk has ended.
GLOBAL int end_native_walk(int outcome)
{
	struct scratch *state = this_cpu();

	if (!state)
		return 0;

	struct sample_header *header = &state->header;

	header->outcome = outcome;
	send_stack_pointers(state);
	if (outcome != OUTCOME_MISS)
		return 0;

	// The C libraries put a thread's control block just above its stack. A child that a
	// thread forks is a leader on such a stack.
	u64 stack = state->regs.value[REG_STACK], top = header->thread_pointer;

	if (state->main_stack_top - stack < top - stack || (header->pid == header->tid && top - stack > MAX_COPY_BYTES))
		top = state->main_stack_top;
	*(struct registers *)next_frame(state) = state->regs;
	if (!copy_stack(state, top))
		header->outcome = OUTCOME_COPY_BUDGET;

	if (state->loaded_key || state->walk_flags & WALK_NEEDS_PROCESS) {
		// The rest of the generated code is unwound with the help of the live process.
		state->is_urgent = 1;
	} else if (settings.script_stacks && !state->config_count && !state->list_count && !is_known(header->executable_key)) {
		// It may be an interpreter, whose samples lack their script frames until it has a configuration.
		make_known(header->executable_key);
		state->is_urgent = 1;
	}
	return header->outcome == OUTCOME_MISS && state->visiting_config != NO_CONFIG;
}

// Needs `regs`, `main_stack_top`, `is_forked` and the keys in the header.
INLINE void walk_user_side(void)
{
	begin_scripts();
	if (end_native_walk(walk_native_stack()))
		follow_frame_pointers();
	finish_scripts();
	if (settings.probed_walker)
		walk_probed_stack();
	walk_own_stacks();
}
