// The states of a thread: one for each interpreter that it runs.
#pragma once
#include "runtimes/python/links.h"

#define MAX_SEARCHED_STATES 256

GLOBAL int begin_python(u64 thread)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state || !IS_THREAD_AT(user_word(thread + PYTHON(script)->thread_id), state->header.thread_pointer))
		return 0;

	struct python_layout *layout = PYTHON(script);
	struct python_walk *walk = PYTHON_WALK(script);
	int is_innermost = !walk->thread;
	u64 holder = layout->thread_cframe ? user_word(thread + layout->thread_cframe) : thread;

	if (read_user(&walk->cursor, sizeof walk->cursor, holder + layout->thread_frame))
		return 0;
	walk->end = layout->thread_base_frame && walk->cursor ? user_word(thread + layout->thread_base_frame) : 0;
	walk->is_at_entry = 1;
	walk->thread = thread;
	walk->leaf_frame = layout->thread_stack_top && is_innermost ? walk->cursor : 0;
	walk->record = layout->thread_cframe ? holder : 0;
	if (layout->thread_cframe && is_innermost) {
		walk->outer_record = user_word(holder + layout->cframe_previous);
		walk->outer_frame = user_word(walk->outer_record + layout->thread_frame);
	}
	return 1;
}

// The thread's state in the interpreter that has called this one, or 0. That is an older one, and those come
// later in the list. So for the main interpreter there is nothing to search.
GLOBAL u64 find_outer_state(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 interpreter = user_word(PYTHON_WALK(script)->thread + PYTHON_STATE_INTERPRETER), thread = 0;

	// The count is for the whole walk, which a process could otherwise have search again at each step.
	for (int step = 0; step < MAX_SEARCHED_STATES && PYTHON_WALK(script)->searched_states++ < MAX_SEARCHED_STATES; step++) {
		if (thread) {
			if (IS_THREAD_AT(user_word(thread + layout->thread_id), state->header.thread_pointer))
				return thread;
			thread = user_word(thread + PYTHON_STATE_NEXT);
		} else if ((interpreter = user_word(interpreter + layout->interpreter_next))) {
			thread = user_word(interpreter + layout->interpreter_threads);
		} else {
			break;
		}
	}
	return 0;
}
