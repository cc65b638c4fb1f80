// Walks the frames of CPython.
#pragma once
#include "python_links.h"

#define STRING_HEAD_BYTES 64
#define SMALL_OBJECT_BYTES 128
// From 3.14 the low bits of a reference say how it is counted.
#define REFERENCE_TAG 3
#define SEARCHED_CELLS 16
#define MAX_CLASS_NAME_BYTES 128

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

// Visits the content of the object whose first `loaded` bytes are in `text`.
INLINE int examine_content(struct script_scratch *script, u64 object, u64 loaded, u64 offset, u64 length)
{
	if (script->visit == DESCRIBE || length > loaded || offset + length > loaded)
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
	if (script->visit == DESCRIBE)
		excerpt(string, layout->string_ascii_data);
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

// Visits the rest of what names that code.
GLOBAL int examine_python_code(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 lines = COPIED(u64, script->object, layout->code_lines);

	examine_python_string(COPIED(u64, script->object, layout->code_name));
	if (script->visit == DESCRIBE)
		excerpt(lines, layout->bytes_data);

	u64 loaded = load_with_content(script, lines, layout->bytes_data);
	u64 length = *(u64 *)masked((u8 *)script->text, STRING_HEAD_BYTES, layout->bytes_length);

	return examine_content(script, lines, loaded, layout->bytes_data, length);
}

// Copies a code object to `object`, and finds what tells it from any other that the address has held.
GLOBAL int load_python_code(u64 code)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct python_layout *layout = PYTHON(script);

	script->last_code = 0;
	if (copy_up_to(script->object, OBJECT_COPY_BYTES, layout->code_bytes, code))
		return 0;

	u64 type = COPIED(u64, script->object, layout->object_type);

	// Catches a frame that is half built, and a build with another layout.
	if (type != script->last_type && user_word(type + layout->type_basic_size) != layout->code_bytes)
		return 0;
	script->last_type = type;

	// From 3.12 no two code objects of an interpreter have the same version, unless it is 0. A
	// process may run one interpreter after another, so the file still counts.
	u32 version = layout->code_version ? COPIED(u32, script->object, layout->code_version) : 0;

	examine_python_file(script);
	if (version)
		script->hash = combine(script->hash, version);
	else
		examine_python_code();

	u64 identity = combine(script->hash, COPIED(u64, script->object, layout->code_name));

	script->last_identity = combine(combine(identity, code), COPIED(u32, script->object, layout->code_first_line));
	script->last_code = code;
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
	int is_self = (letters & 0xffffffffff) == ('s' | 'e' << 8 | 'l' << 16 | 'f' << 24);

	if (!is_self && (u32)letters != ('c' | 'l' << 8 | 's' << 16))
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
	struct script_frame *last = script_frame_at(script, script->header.count - 1);

	if (script->header.count && !(last->flags & SCRIPT_ENTRY))
		last->flags |= SCRIPT_ENTRY;
	else
		add_script_frame(script, 0, 0, SCRIPT_ENTRY);
}

INLINE void examine_python_names(struct script_scratch *script, u64 class_name, long class_name_bytes)
{
	if (class_name_bytes > 0)
		examine(class_name, class_name_bytes);
	examine_python_string(COPIED(u64, script->object, PYTHON(script)->code_file));
	examine_python_code();
}

GLOBAL int add_python_frame(u64 frame, u64 code, u32 position, u32 flags)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 class_name = PYTHON(script)->frame_locals ? python_class_name(frame) : 0;
	long name_bytes = class_name ? read_user_string(script->text, MAX_CLASS_NAME_BYTES, class_name) : 0;

	script->hash = script->last_identity;
	if (name_bytes > 0)
		examine(class_name, name_bytes);

	u64 key = code_key(state, script->hash);

	if (script->is_forked && find_alias(key)) {
		key = script->last_key;
	} else if (script->is_forked) {
		script->hash = COPIED(u32, script->object, PYTHON(script)->code_first_line);
		examine_python_names(script, class_name, name_bytes);
		key = share_key(key);
	}
	if (begin_description(script, key, code, name_bytes > 0 ? class_name : 0)) {
		excerpt(code, PYTHON(script)->code_bytes);
		examine_python_names(script, class_name, name_bytes);
		send_description();
	}
	add_script_frame(script, key, position, flags);
	return 0;
}

GLOBAL int python_step(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return SCRIPT_UNREADABLE;

	struct python_layout *layout = PYTHON(script);
	u64 frame = script->cursor;

	if (frame == script->end)
		return script->is_at_entry && !script->outer_frame ? SCRIPT_WHOLE : pass_loose_end(script);
	script->is_at_entry = 0;
	if (copy_up_to(script->frame, FRAME_COPY_BYTES, layout->frame_bytes, frame))
		return python_fault(script);
	script->cursor = COPIED(u64, script->frame, layout->frame_previous);

	u8 owner = COPIED(u8, script->frame, layout->frame_owner);

	if (layout->frame_owner && owner >= layout->shim_owner) {
		mark_python_entry(script);
		script->record = script->record ?: frame;
		return pass_python_entry(script);
	}

	u64 code = COPIED(u64, script->frame, layout->frame_code) & ~REFERENCE_TAG;

	if (!code || (code != script->last_code && !load_python_code(code)))
		return python_fault(script);

	s32 position = python_position(script, code);
	int is_entry = !layout->frame_owner || (layout->frame_is_entry && COPIED(u8, script->frame, layout->frame_is_entry));

	// Python's own tracebacks leave out a frame that has not begun, and so its shim for __init__.
	if (!layout->frame_owner || owner == layout->generator_owner ||
	    position >= 2 * COPIED(s32, script->object, layout->code_first_traceable))
		add_python_frame(frame, code, position, is_entry ? SCRIPT_ENTRY : 0);
	else if (is_entry)
		mark_python_entry(script);
	return is_entry ? pass_python_entry(script) : SCRIPT_CONTINUE;
}

// Says whether `thread` is the state of the sampled thread, and if so points the cursor at its leaf.
GLOBAL int begin_python(u64 thread, u64 thread_pointer)
{
	struct script_scratch *script = this_script();

	if (!script || !IS_THREAD_AT(user_word(thread + PYTHON(script)->thread_id), thread_pointer))
		return 0;

	struct python_layout *layout = PYTHON(script);
	u64 holder = layout->thread_cframe ? user_word(thread + layout->thread_cframe) : thread;

	if (read_user(&script->cursor, sizeof script->cursor, holder + layout->thread_frame))
		return 0;
	script->end = layout->thread_base_frame && script->cursor ? user_word(thread + layout->thread_base_frame) : 0;
	script->is_at_entry = 1;
	script->thread = thread;
	script->leaf_frame = layout->thread_stack_top ? script->cursor : 0;
	if (layout->thread_cframe) {
		script->record = holder;
		script->outer_record = user_word(holder + layout->cframe_previous);
		script->outer_frame = user_word(script->outer_record + layout->thread_frame);
	} else {
		script->record = script->outer_record = script->outer_frame = 0;
	}
	return 1;
}

INLINE u32 distance_in_words(u64 from, u64 to)
{
	u64 words = (to - from) / sizeof(u64);

	return to < from ? 0 : words < MAX_DISTANCE_WORDS ? words : MAX_DISTANCE_WORDS;
}

// Lets user space tell whether the innermost frames belong to the innermost call of the eval loop.
INLINE void note_python_record(struct script_scratch *script, u64 stack_pointer, u64 frame_pointer)
{
	script->frames[0].flags |= distance_in_words(stack_pointer, script->record) << RECORD_DISTANCE_SHIFT |
				   distance_in_words(stack_pointer, frame_pointer) << FRAME_DISTANCE_SHIFT;
}
