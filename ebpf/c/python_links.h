// Finds the true innermost frame of CPython in the moments when the thread points to another.
#pragma once
#include "scripts.h"

#define PYTHON(script) ((struct python_layout *)(script)->recipe.layout)
#define MAX_FRAME_WORDS 1024
#define MAX_NESTED_GENERATORS 256
#define OWNED_BY_THREAD 0

// In 3.11 and 3.12 a call of the eval loop publishes its record before it fills in the frame, so that
// may be one of an earlier call. Until the frames have led to the caller's, a fault starts the walk over there.
INLINE int start_over(struct script_scratch *script)
{
	script->cursor = script->outer_frame;
	script->record = script->outer_record;
	script->outer_record = script->outer_frame = script->header.count = 0;
	script->is_at_entry = 1;
	return SCRIPT_CONTINUE;
}

INLINE int python_fault(struct script_scratch *script)
{
	return script->outer_record && script->header.count <= 1 ? start_over(script) : SCRIPT_UNREADABLE;
}

// For the frame, just read, with which a call of the eval loop begins.
INLINE int pass_python_entry(struct script_scratch *script)
{
	if (script->outer_record && script->cursor != script->outer_frame)
		return start_over(script);
	script->outer_record = script->outer_frame = 0;
	script->is_at_entry = 1;
	return SCRIPT_CONTINUE;
}

// The frame of the innermost function that is no generator, or 0. Those lie side by side.
GLOBAL u64 last_function_frame(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 chunk = user_word(script->thread + layout->thread_stack_chunk);
	u64 frame = user_word(script->thread + layout->thread_stack_top);

	for (u32 words = 1; words <= MAX_FRAME_WORDS && frame > chunk; words++) {
		frame -= sizeof(u64);

		u64 code = user_word(frame + layout->frame_code);

		if (code && (u32)user_word(code + layout->code_frame_words) == words &&
		    user_word(user_word(code + layout->object_type) + layout->type_basic_size) == layout->code_bytes)
			return frame;
	}
	return 0;
}

// The innermost frame but for `leaf_frame`. Running generators are found by their records of exceptions.
GLOBAL u64 find_generators_caller(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 function = last_function_frame(), exception = user_word(script->thread + layout->thread_exception);

	if (exception + layout->exception_to_frame == script->leaf_frame)
		exception = user_word(exception + layout->exception_previous);
	// The last record is the thread's own.
	if (!user_word(exception + layout->exception_previous))
		return function;

	u64 generator = exception + layout->exception_to_frame, frame = generator;

	for (int depth = 0; depth < MAX_NESTED_GENERATORS && frame != function; depth++) {
		if ((u8)user_word(frame + layout->frame_owner) == OWNED_BY_THREAD)
			return function;
		frame = user_word(frame + layout->frame_previous);
	}
	return generator;
}

// For frames that end before the one with which their call began. As 3.12 enters or leaves a generator,
// the thread points to that for a moment while it has no caller.
INLINE int pass_loose_end(struct script_scratch *script)
{
	u64 caller = script->leaf_frame && script->outer_record && script->header.count <= 1 ? find_generators_caller() : 0;

	script->leaf_frame = 0;
	if (!caller || caller == script->outer_frame)
		return python_fault(script);
	script->cursor = caller;
	script->header.count = 0;
	return SCRIPT_CONTINUE;
}
