// Finds the function of a frame of V8. All its code keeps frame pointers, so it needs no step of its own.
#pragma once
#include "abi/abi.h"

struct v8_offsets {
	s32 frame_context, frame_function, frame_bytecode, frame_position;
	u32 function_shared, shared_script, shared_number, script_id, map_type, bytecode_data, bytecode_positions;
	u32 shared_type, script_type, bytecode_type;
	u32 wasm_mark, wasm_exit_mark; // what such frames have in place of a context
};

// V8's `position` is an offset into the bytecode and, above that, a hash of the block of machine code
// at the frame's address. That tells the code from any that takes its place.
#define NO_POSITION 0xffffff
#define CODE_CHECK_SHIFT 24
#define CODE_CHECK_BYTES 16

enum v8_frame_flag {
	// No frame. The key is the address that the leaf returns to if it has no frame of its own.
	V8_RETURN_ADDRESS = 2,
	// The collector is moving the frame's function.
	V8_IS_MOVING = 4,
	// It is of a function in WebAssembly, or only passes a call from there on to JavaScript.
	V8_IS_WASM = 8,
	V8_LEAVES_WASM = 16,
};

#ifndef LAYOUT_ONLY
#include "scripts/naming.h"

struct v8_walk {
	// The maps that were last found to be of these types.
	u64 shared_map, script_map, bytecode_map;
	// What the frame before found, which holds for this one if the addresses are the same.
	u64 last_function, last_positions, last_key, last_script, last_script_id;
	// What the description of that function is to have.
	u64 shared, owner;
};

#define V8(script) RUNTIME_LAYOUT(v8_offsets, script)
#define V8_WALK(script) RUNTIME_STATE(v8_walk, script)
#define MAX_FRAME_DISTANCE (1 << 20)
#define V8_HEAD_BYTES 72
#define BYTECODE_HEAD_BYTES 40
// Where the interpreter keeps its place between calls.
#ifdef TARGET_ARM64
#define REG_BYTECODE 20
#define REG_POSITION 19
#else
#define REG_BYTECODE R12
#define REG_POSITION R9
#endif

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

// Sets `last_key` to the key of a function, or to 0 for a builtin. Returns 0 if it is no function.
// V8 makes a table of `positions` when it first needs one, and the function is then worth a new look.
GLOBAL int examine_function(u64 function, u64 positions)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct v8_offsets *layout = V8(script);
	u64 shared = user_word(function - 1 + layout->function_shared);

	// The number is near the object's end, and what follows the object may be unmapped.
	if (copy_up_to(script->object, V8_HEAD_BYTES, layout->shared_number + sizeof(u32), shared - 1) ||
	    !has_type(script, COPIED(u64, script->object, 0), layout->shared_type, &V8_WALK(script)->shared_map))
		return 0;

	u64 file = COPIED(u64, script->object, layout->shared_script);
	u64 number = COPIED(u32, script->object, layout->shared_number);

	V8_WALK(script)->last_function = function;
	V8_WALK(script)->last_positions = positions;
	V8_WALK(script)->last_key = 0;
	if (file != V8_WALK(script)->last_script) {
		if (read_user(script->object, V8_HEAD_BYTES, file - 1) ||
		    !has_type(script, COPIED(u64, script->object, 0), layout->script_type, &V8_WALK(script)->script_map))
			return 1;
		V8_WALK(script)->last_script = file;
		V8_WALK(script)->last_script_id = COPIED(u64, script->object, layout->script_id);
	}

	// Scripts are numbered, as are the functions of each. The address tells one isolate from another.
	u64 owner = V8_WALK(script)->last_script_id | number;

	V8_WALK(script)->last_key = code_key(state, combine(hash_pair(file, positions), owner));
	V8_WALK(script)->shared = shared;
	V8_WALK(script)->owner = owner;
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
	    !has_type(script, COPIED(u64, script->object, 0), layout->bytecode_type, &V8_WALK(script)->bytecode_map))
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
INLINE void add_return_address(struct script_scratch *script, struct registers *regs)
{
#ifdef TARGET_ARM64
	u64 address = WITHOUT_SIGNATURE(regs->value[REG_LINK]) - 1;
#else
	u64 top = stack_word(regs->value[REG_STACK]);
	u64 address = (top == regs->value[REG_FRAME] ? stack_word(regs->value[REG_STACK] + 8) : top) - 1;
#endif

	add_script_frame(script, address, code_check(script, address), V8_RETURN_ADDRESS);
}

GLOBAL int visit_v8(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct v8_offsets *layout = V8(script);
	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME], function = stack_word(frame + layout->frame_function), key = 0;
	int is_built = frame + layout->frame_function - regs->value[REG_STACK] < MAX_FRAME_DISTANCE && is_object(function);
	u64 context = is_built ? stack_word(frame + layout->frame_context) : 0;
	u32 position = NO_POSITION, flags = 0;

	// Other frames have a number in place of the context.
	if (is_object(context)) {
		position = bytecode_position(script, regs);

		u64 positions = position == NO_POSITION ? 0 : COPIED(u64, script->object, layout->bytecode_positions);
		u64 change = (function ^ V8_WALK(script)->last_function) | (positions ^ V8_WALK(script)->last_positions);

		OPAQUE(change);
		if (!change || examine_function(function, positions))
			key = V8_WALK(script)->last_key;
		else
			flags = V8_IS_MOVING;
	} else if (context) {
		flags = context == layout->wasm_mark ? V8_IS_WASM : context == layout->wasm_exit_mark ? V8_LEAVES_WASM : 0;
	}
	if (is_leaf(regs))
		add_return_address(script, regs);
	if (is_leaf(regs) || key || flags & V8_IS_WASM)
		position |= code_check(script, regs->pc);
	if (key)
		yield_frame(script, key, position, flags);
	else
		add_script_frame(script, 0, position, flags);
	return 0;
}

// The function is read from the process, and soon, since the collector moves it.
GLOBAL int describe_v8(void)
{
	struct script_scratch *script = this_script();

	if (script) {
		script->description.code = V8_WALK(script)->shared;
		script->description.owner = V8_WALK(script)->owner;
		script->needs_process = 1;
	}
	return 0;
}

RUNTIME(v8) = { .visit = visit_v8, .describe = describe_v8 };
#endif
