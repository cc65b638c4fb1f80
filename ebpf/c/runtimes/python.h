// Walks the frames of CPython.
#pragma once
#include "abi/abi.h"

// Offsets, sizes and masks from scripts/add-layout. What a release lacks is 0.
struct python_layout {
	u32 thread_id, thread_cframe, cframe_previous, thread_frame, thread_base_frame;
	u32 thread_stack_chunk, thread_stack_top, thread_exception, exception_previous, exception_to_frame, code_frame_words;
	u32 interpreter_next, interpreter_threads;
	u32 frame_bytes, frame_previous, frame_code, frame_instruction, frame_locals;
	u32 frame_owner, frame_is_entry, frame_copy_index, generator_owner, shim_owner;
	u32 instruction_unit; // 0 where a frame holds a pointer, not an index
	u32 code_bytes, code_name, code_file, code_lines, code_first_line, code_first_traceable;
	u32 code_version, code_copies, copies_items;
	u32 code_argument_count, code_local_count, code_local_names, code_cell_names, code_cell_arguments;
	u32 object_type, type_name, type_basic_size, type_flags, type_is_metaclass;
	u32 cell_value, tuple_items, bytes_length, bytes_data;
	u32 string_length, string_state, string_ascii_data, string_wide_data;
	u32 string_width_unit, string_is_compact, string_is_ascii;
};

// Every thread's state begins with its two neighbours and its interpreter.
#define PYTHON_STATE_NEXT 8
#define PYTHON_STATE_INTERPRETER 16

#ifndef LAYOUT_ONLY
#include "runtimes/python/links.h"
#include "runtimes/python/threads.h"

#define STRING_HEAD_BYTES 64
#define SMALL_OBJECT_BYTES 128
// From 3.14 the low bits of a reference say how it is counted.
#define REFERENCE_TAG 3
#define SEARCHED_CELLS 16
#define MAX_CLASS_NAME_BYTES 128
// With their NULs, as words.
#define NAME_SELF ('s' | 'e' << 8 | 'l' << 16 | 'f' << 24)
#define NAME_CLS ('c' | 'l' << 8 | 's' << 16)

// Copies the head of an object to `text`, with as much of its content as is likely to be all and
// is in the same page. Returns how many bytes that is.
INLINE u64 load_with_content(struct script_scratch *script, u64 object, u64 head_bytes)
{
	u64 in_page = 4096 - object % 4096, bytes = in_page < SMALL_OBJECT_BYTES ? in_page : SMALL_OBJECT_BYTES;

	bytes = bytes > head_bytes ? bytes : head_bytes;
	if (!copy_up_to(script->text, SMALL_OBJECT_BYTES, bytes, object))
		return bytes;
	script->is_unshared = 1;
	return 0;
}

// Examines the content of the object whose first `loaded` bytes are in `text`.
INLINE int examine_content(struct script_scratch *script, u64 object, u64 loaded, u64 offset, u64 length)
{
	if (script->examination == DESCRIBE || length > loaded || offset + length > loaded)
		return examine(object + offset, length);
	hash_text(script, offset / sizeof(u64), length);
	return 0;
}

GLOBAL int examine_python_string(u64 string)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 loaded = load_with_content(script, string, layout->string_ascii_data);
	u32 state = *(u32 *)masked((u8 *)script->text, STRING_HEAD_BYTES, layout->string_state);
	u64 length = *(u64 *)masked((u8 *)script->text, STRING_HEAD_BYTES, layout->string_length);
	u64 offset = state & layout->string_is_ascii ? layout->string_ascii_data : layout->string_wide_data;
	u64 width = state / (layout->string_width_unit ?: 1) & 7;

	script->hash += width;
	if (script->examination == DESCRIBE)
		describe_range(string, layout->string_ascii_data);
	return examine_content(script, string, loaded, offset, length * width);
}

// Starts the hash with the file of the code in `object`.
INLINE void examine_python_file(struct script_scratch *script)
{
	u64 file = COPIED(u64, script->object, PYTHON(script)->code_file);
	u64 tag = memo_tag(script, file);
	struct memo *memo = memo_for(script, tag);

	if (memo->tag != tag) {
		script->hash = 0;
		examine_python_string(file);
		*memo = (struct memo){ tag, script->hash };
	}
	script->hash = memo->value;
}

// Examines the rest of what names that code.
INLINE int examine_python_code(struct script_scratch *script)
{
	struct python_layout *layout = PYTHON(script);
	u64 lines = COPIED(u64, script->object, layout->code_lines);

	examine_python_string(COPIED(u64, script->object, layout->code_name));
	if (script->examination == DESCRIBE)
		describe_range(lines, layout->bytes_data);

	u64 loaded = load_with_content(script, lines, layout->bytes_data);
	u64 length = *(u64 *)masked((u8 *)script->text, STRING_HEAD_BYTES, layout->bytes_length);

	return examine_content(script, lines, loaded, layout->bytes_data, length);
}

// Copies a code object to `object`, and finds what tells it from any other that the address has held.
INLINE int load_python_code(struct script_scratch *script, u64 code)
{
	struct python_layout *layout = PYTHON(script);

	PYTHON_WALK(script)->last_code = 0;
	if (copy_up_to(script->object, OBJECT_COPY_BYTES, layout->code_bytes, code))
		return 0;

	u64 type = COPIED(u64, script->object, layout->object_type);

	// Catches a frame that is half built, and a build with another layout.
	if (type != PYTHON_WALK(script)->last_type && user_word(type + layout->type_basic_size) != layout->code_bytes)
		return 0;
	PYTHON_WALK(script)->last_type = type;

	// From 3.12 no two code objects of an interpreter have the same version, unless it is 0. A
	// process may run one interpreter after another, so the file still counts.
	u32 version = layout->code_version ? COPIED(u32, script->object, layout->code_version) : 0;

	examine_python_file(script);
	if (version)
		script->hash = combine(script->hash, version);
	else
		examine_python_code(script);

	u64 identity = combine(script->hash, COPIED(u64, script->object, layout->code_name));

	PYTHON_WALK(script)->last_identity = combine(combine(identity, code), COPIED(u32, script->object, layout->code_first_line));
	PYTHON_WALK(script)->last_code = code;
	return 1;
}

// An argument that an inner function uses is moved to a cell.
GLOBAL u64 first_argument_in_cell(u64 frame)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 arguments = COPIED(u64, script->object, layout->code_cell_arguments);
	u64 count = user_word(COPIED(u64, script->object, layout->code_cell_names) + layout->bytes_length);
	u64 cells = frame + layout->frame_locals + COPIED(u32, script->object, layout->code_local_count) * sizeof(u64);

	for (u64 cell = 0; arguments && cell < SEARCHED_CELLS && cell < count; cell++) {
		u64 argument;

		if (!read_user(&argument, sizeof argument, arguments + cell * sizeof(u64)) && !argument)
			return user_word(user_word(cells + cell * sizeof(u64)) + layout->cell_value);
	}
	return 0;
}

// Before 3.11 code does not know its class. This is the name of that of `self`, or of `cls`, or 0.
GLOBAL u64 python_class_name(u64 frame)
{
	struct script_scratch *script = this_script();

	if (!script || !COPIED(u32, script->object, PYTHON(script)->code_argument_count))
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 name = user_word(COPIED(u64, script->object, layout->code_local_names) + layout->tuple_items);
	u64 letters = user_word(name + layout->string_ascii_data);
	int is_self = (letters & 0xffffffffff) == NAME_SELF;

	if (!is_self && (u32)letters != NAME_CLS)
		return 0;

	u64 object = user_word(frame + layout->frame_locals) ?: first_argument_in_cell(frame);
	u64 type = user_word(object + layout->object_type);

	if (!is_self)
		type = user_word(type + layout->type_flags) & layout->type_is_metaclass ? object : 0;
	return type ? user_word(type + layout->type_name) : 0;
}

INLINE u32 python_position(struct script_scratch *script, u64 code)
{
	struct python_layout *layout = PYTHON(script);
	u64 start = code + layout->code_bytes;

	if (layout->instruction_unit)
		return COPIED(u32, script->frame, layout->frame_instruction) * layout->instruction_unit;
	// Without the GIL, each thread runs a copy of the bytecode.
	if (layout->code_copies && COPIED(u32, script->frame, layout->frame_copy_index))
		start = user_word(COPIED(u64, script->object, layout->code_copies) + layout->copies_items +
				  COPIED(u32, script->frame, layout->frame_copy_index) * sizeof(u64));
	return COPIED(u64, script->frame, layout->frame_instruction) - start;
}

// Notes that a call of the eval loop begins with the last frame, or has no frame yet.
INLINE void mark_python_entry(struct script_scratch *script)
{
	struct script_frame *last = script->count ? script_frame_at(script->count - 1) : 0;

	if (last && !(last->flags & SCRIPT_ENTRY)) {
		last->flags |= SCRIPT_ENTRY;
		last->stack_address = script->stack_address;
	} else {
		add_script_frame(script, 0, 0, SCRIPT_ENTRY);
	}
}

// `code` is the code object, and `owner` the name of its class, if the code does not have that.
GLOBAL int describe_python(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_walk *walk = PYTHON_WALK(script);

	script->hash = COPIED(u32, script->object, PYTHON(script)->code_first_line);
	script->description.code = walk->last_code;
	script->description.owner = walk->class_name;
	add_range(script, walk->last_code, PYTHON(script)->code_bytes);
	if (walk->class_name)
		examine(walk->class_name, walk->class_name_bytes);
	examine_python_string(COPIED(u64, script->object, PYTHON(script)->code_file));
	return examine_python_code(script);
}

// The position counts bytes into the bytecode.
GLOBAL int yield_python_frame(u32 position, u32 flags)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct python_walk *walk = PYTHON_WALK(script);
	long name_bytes = walk->class_name ? read_user_string(script->text, MAX_CLASS_NAME_BYTES, walk->class_name) : 0;

	script->hash = walk->last_identity;
	walk->class_name_bytes = name_bytes;
	if (name_bytes > 0)
		examine(walk->class_name, name_bytes);
	else
		walk->class_name = 0;
	script->may_share = 1;
	yield_frame(script, code_key(state, script->hash), position, flags);
	return 0;
}

GLOBAL int step_python(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return SCRIPT_UNREADABLE;

	struct python_layout *layout = PYTHON(script);
	struct python_walk *walk = PYTHON_WALK(script);
	u64 frame = walk->cursor;

	if (frame == walk->end && (!walk->is_at_entry || walk->outer_frame))
		return pass_loose_end(script);
	if (frame == walk->end) {
		u64 outer = layout->interpreter_threads ? find_outer_state() : 0;

		return outer && begin_python(outer) ? SCRIPT_CONTINUE : SCRIPT_WHOLE;
	}
	walk->is_at_entry = 0;
	if (copy_up_to(script->frame, FRAME_COPY_BYTES, layout->frame_bytes, frame))
		return python_fault(script);
	walk->cursor = COPIED(u64, script->frame, layout->frame_previous);

	u8 owner = COPIED(u8, script->frame, layout->frame_owner);

	// From 3.12 each call of the eval loop begins with a frame on the native stack, which runs no code.
	if (layout->frame_owner && owner >= layout->shim_owner) {
		script->stack_address = frame;
		mark_python_entry(script);
		return pass_python_entry(script);
	}

	u64 code = COPIED(u64, script->frame, layout->frame_code) & ~REFERENCE_TAG;

	if (!code || (code != walk->last_code && !load_python_code(script, code)))
		return python_fault(script);

	s32 position = python_position(script, code);
	int is_entry = !layout->frame_owner || (layout->frame_is_entry && COPIED(u8, script->frame, layout->frame_is_entry));

	script->stack_address = is_entry ? walk->record : 0;
	// Python's own tracebacks leave out a frame that has not begun, and so its shim for __init__.
	if (!layout->frame_owner || owner == layout->generator_owner ||
	    position >= 2 * COPIED(s32, script->object, layout->code_first_traceable)) {
		walk->class_name = layout->frame_locals ? python_class_name(frame) : 0;
		yield_python_frame(position, is_entry ? SCRIPT_ENTRY : 0);
	} else if (is_entry) {
		mark_python_entry(script);
	}
	return is_entry ? pass_python_entry(script) : SCRIPT_CONTINUE;
}

RUNTIME(python) = { .begin = begin_python, .step = step_python, .describe = describe_python };
#endif
