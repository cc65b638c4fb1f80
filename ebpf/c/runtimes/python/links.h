// Finds the true innermost frame of CPython in the moments when the thread points to another.
#pragma once
#include "scripts/naming.h"

struct python_walk {
	u64 cursor; // the frame to read next
	u64 end;    // where the frames end
	u64 is_at_entry;
	// The record that the present call of the eval loop has on the native stack, in 3.11 and 3.12.
	u64 record;
	// Until the frames of the innermost call are known to be sound: its caller's record and frame.
	u64 outer_record, outer_frame;
	u64 thread, leaf_frame; // the second only until its caller has been sought
	u64 searched_states;
	// What the frame before found, which holds for this one if the addresses are the same.
	u64 last_code, last_identity, last_type;
	// Before 3.11: the name of the class of the frame at hand.
	u64 class_name, class_name_bytes;
};

#define PYTHON(script) RUNTIME_LAYOUT(python_layout, script)
#define PYTHON_WALK(script) RUNTIME_STATE(python_walk, script)
#define MAX_FRAME_WORDS 1024
#define MAX_NESTED_GENERATORS 256
#define OWNED_BY_THREAD 0

// In 3.11 and 3.12 a call of the eval loop publishes its record before it fills in the frame, so that
// may be one of an earlier call. Until the frames have led to the caller's, a fault starts the walk over there.
INLINE int start_over(struct script_scratch *script)
{
	struct python_walk *walk = PYTHON_WALK(script);

	walk->cursor = walk->outer_frame;
	walk->record = walk->outer_record;
	walk->outer_record = walk->outer_frame = 0;
	walk->is_at_entry = 1;
	script->count = script->yielded.key = 0;
	return SCRIPT_CONTINUE;
}

INLINE int python_fault(struct script_scratch *script)
{
	return PYTHON_WALK(script)->outer_record && script->count <= 1 ? start_over(script) : SCRIPT_UNREADABLE;
}

// For the frame, just read, with which a call of the eval loop begins.
INLINE int pass_python_entry(struct script_scratch *script)
{
	struct python_walk *walk = PYTHON_WALK(script);

	if (walk->outer_record && walk->cursor != walk->outer_frame)
		return start_over(script);
	if (PYTHON(script)->frame_is_entry)
		walk->record = walk->outer_record ?: user_word(walk->record + PYTHON(script)->cframe_previous);
	walk->outer_record = walk->outer_frame = 0;
	walk->is_at_entry = 1;
	return SCRIPT_CONTINUE;
}

// The frame of the innermost function that is no generator, or 0. Those lie side by side.
GLOBAL u64 last_function_frame(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 chunk = user_word(PYTHON_WALK(script)->thread + layout->thread_stack_chunk);
	u64 frame = user_word(PYTHON_WALK(script)->thread + layout->thread_stack_top);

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
	u64 function = last_function_frame(), exception = user_word(PYTHON_WALK(script)->thread + layout->thread_exception);

	if (exception + layout->exception_to_frame == PYTHON_WALK(script)->leaf_frame)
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
	struct python_walk *walk = PYTHON_WALK(script);
	u64 caller = walk->leaf_frame && walk->outer_record && script->count <= 1 ? find_generators_caller() : 0;

	walk->leaf_frame = 0;
	if (!caller || caller == walk->outer_frame)
		return python_fault(script);
	walk->cursor = caller;
	script->count = 0;
	return SCRIPT_CONTINUE;
}
