// Follows a recipe to the sampled thread, and drives the step function of its language.
#pragma once
#include "python.h"
#include "ruby.h"

GLOBAL int begin_script(u64 thread_pointer, u64 stack_pointer)
{
	struct script_scratch *script = this_script();

	for (int choice = 0; script && choice < THREAD_PATHS; choice++) {
		struct thread_path *path = &script->recipe.paths[choice];
		u64 thread = path->length ? thread_pointer : 0;

		for (int hop = 0; hop < MAX_HOPS && hop < path->length && thread; hop++)
			thread = user_word(thread + path->hop[hop]);
		if (thread && (script->recipe.language == LANGUAGE_PYTHON ? begin_python(thread, thread_pointer)
									  : begin_ruby(thread, stack_pointer)))
			return 1;
	}
	return 0;
}

// Sends the script frames of the sampled thread. Returns whether user space should come at once.
GLOBAL int walk_script(u64 stack_pointer, u64 frame_pointer)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();
	int outcome = SCRIPT_CONTINUE, step = 0;

	if (!script || !state)
		return 0;
	state->header.layout_id = script->recipe.layout_id;
	state->header.script_outcome = SCRIPT_NO_THREAD;
	if (!begin_script(state->header.thread_pointer, stack_pointer))
		return 0;

	begin_script_stack(script, &state->header);
	if (script->recipe.language == LANGUAGE_PYTHON) {
		for (; step < MAX_SCRIPT_FRAMES && outcome == SCRIPT_CONTINUE; step++)
			outcome = python_step();
		note_python_record(script, stack_pointer, frame_pointer);
	} else {
		for (; step < MAX_SCRIPT_FRAMES && outcome == SCRIPT_CONTINUE; step++)
			outcome = ruby_step();
	}
	send_script_stack(script, &state->header, outcome == SCRIPT_CONTINUE ? SCRIPT_TOO_DEEP : outcome);
	return script->needs_reader;
}
