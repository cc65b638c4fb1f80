// Finds the function of a frame of V8. All its code keeps frame pointers, so it needs no step of its own.
#pragma once
#include "jit.h"

#define V8(script) ((struct v8_offsets *)(script)->recipe.layout)
#define MAX_FRAME_DISTANCE (1 << 20)
#define V8_HEAD_BYTES 72
#define BYTECODE_HEAD_BYTES 40
// Where the interpreter keeps its place between calls.
#define REG_BYTECODE R12
#define REG_POSITION R9

INLINE int is_object(u64 value)
{
	return (value & 7) == 1;
}

// Objects of one type share their map, so the last one that was found to be right is in `known`.
INLINE int has_type(struct script_scratch *script, u64 map, u32 type, u64 *known)
{
	if (map != *known && (u16)user_word(map - 1 + V8(script)->map_type) != type)
		return 0;
	*known = map;
	return 1;
}

// Sets `last_identity` to the key of a function, or to 0 for a builtin. Returns 0 if it is no function.
// V8 makes a table of `positions` when it first needs one, and the function is then worth a new look.
GLOBAL int examine_function(u64 function, u64 positions)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct v8_offsets *layout = V8(script);
	u64 shared = user_word(function - 1 + layout->function_shared);

	if (read_user(script->object, V8_HEAD_BYTES, shared - 1) ||
	    !has_type(script, COPIED(u64, script->object, 0), layout->shared_type, &script->last_type))
		return 0;

	u64 file = COPIED(u64, script->object, layout->shared_script);
	u64 number = COPIED(u32, script->object, layout->shared_number);

	script->last_code = function ^ positions;
	script->last_identity = 0;
	if (file != script->last_file) {
		if (read_user(script->object, V8_HEAD_BYTES, file - 1) ||
		    !has_type(script, COPIED(u64, script->object, 0), layout->script_type, &script->cursor))
			return 1;
		script->last_file = file;
		script->last_file_hash = COPIED(u64, script->object, layout->script_id);
	}

	// Scripts are numbered, as are the functions of each. The address tells one isolate from another.
	u64 owner = script->last_file_hash | number;

	script->last_identity = code_key(state, combine(hash_pair(file, positions), owner));
	if (begin_description(script, script->last_identity, shared, owner)) {
		script->needs_reader = 1;
		send_description();
	}
	return 1;
}

// The offset into the bytecode, if the frame is or was the interpreter's. Leaves the bytecode in `object`.
INLINE u32 bytecode_position(struct script_scratch *script, struct registers *regs)
{
	struct v8_offsets *layout = V8(script);
	u64 frame = regs->value[REG_FRAME], position = stack_word(frame + layout->frame_position);

	if ((u32)position || frame + layout->frame_position < regs->value[REG_STACK])
		return NO_POSITION;

	u64 bytecode = stack_word(frame + layout->frame_bytecode);

	if (!is_object(bytecode) || read_user(script->object, BYTECODE_HEAD_BYTES, bytecode - 1) ||
	    !has_type(script, COPIED(u64, script->object, 0), layout->bytecode_type, &script->end))
		return NO_POSITION;
	position >>= 32;
	if (is_leaf(regs) && regs->value[REG_BYTECODE] == bytecode && regs->value[REG_POSITION] < NO_POSITION)
		position = regs->value[REG_POSITION];
	// It counts from the tagged address of the array.
	position -= layout->bytecode_data - 1;
	return position < NO_POSITION ? position : NO_POSITION;
}

// `code_check` in Rust is the same.
INLINE u32 code_check(struct script_scratch *script, u64 address)
{
	read_user(script->text, CODE_CHECK_BYTES, address & ~(u64)(CODE_CHECK_BYTES - 1));
	return (script->text[0] * 3 + script->text[1]) * 0x9e3779b97f4a7c15 >> 56 << CODE_CHECK_SHIFT;
}

// A leaf may have no frame of its own. The frame pointer then belongs to its caller, which it returns to here.
INLINE void add_return_address(struct script_scratch *script, struct registers *regs, u32 anchor)
{
	u64 top = stack_word(regs->value[REG_STACK]);
	u64 address = (top == regs->value[REG_FRAME] ? stack_word(regs->value[REG_STACK] + 8) : top) - 1;

	add_script_frame(script, address, code_check(script, address), anchored(anchor, SCRIPT_RETURN_ADDRESS));
}

// Adds a script frame for the frame that the registers describe.
GLOBAL int add_v8_frame(u32 anchor)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state || !has_room_for_frames(script))
		return OUTCOME_TOO_DEEP;

	struct v8_offsets *layout = V8(script);
	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME], function = stack_word(frame + layout->frame_function), key = 0;
	u32 position = NO_POSITION, flags = 0;

	// Other frames have a number in place of the context.
	if (frame + layout->frame_function - regs->value[REG_STACK] < MAX_FRAME_DISTANCE && is_object(function) &&
	    is_object(stack_word(frame + layout->frame_context))) {
		position = bytecode_position(script, regs);

		u64 positions = position == NO_POSITION ? 0 : COPIED(u64, script->object, layout->bytecode_positions);

		if ((function ^ positions) == script->last_code || examine_function(function, positions))
			key = script->last_identity;
		else
			flags = SCRIPT_IS_MOVING;
	}
	if (is_leaf(regs))
		add_return_address(script, regs, anchor);
	if (is_leaf(regs) || key)
		position |= code_check(script, regs->pc);
	add_script_frame(script, key, position, anchored(anchor, flags));
	return OUTCOME_CONTINUE;
}

GLOBAL int follow_v8_frame(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return 0;

	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME];

	if (frame - regs->value[REG_STACK] > MAX_FRAME_DISTANCE ||
	    add_v8_frame(ANCHOR_BY_FRAME_POINTER | frame / sizeof(u64) % ANCHOR_BY_FRAME_POINTER) != OUTCOME_CONTINUE)
		return 0;
	regs->pc = stack_word(frame + 8) - 1;
	regs->value[REG_FRAME] = stack_word(frame);
	regs->value[REG_STACK] = frame + 16;
	regs->known = 1 << REG_STACK | 1 << REG_FRAME;
	return 1;
}

// Functions move, so they must be found now, also beyond a miss. V8's C++ keeps frame pointers too.
GLOBAL int follow_v8_frames(void)
{
	for (int depth = 0; depth < MAX_SCRIPT_FRAMES && follow_v8_frame(); depth++)
		;
	return 0;
}

INLINE void begin_v8(struct script_scratch *script, struct sample_header *sample)
{
	begin_script_stack(script, sample);
	script->cursor = script->end = 0;
}
