// Examines what names a frame of CRuby: its iseq, its class and its method.
#pragma once
#include "scripts/naming.h"

struct ruby_walk {
	u64 cursor; // the control frame to read next
	u64 end;    // where the frames end
	u64 is_past_leaf;
	u64 vm;
	u64 epoch; // stands for the process, from one major collection to the next
	u64 may_remember;
	// Of the frame at hand.
	u64 iseq, method, class_name, method_name, name_flags;
};

#define RUBY(script) RUNTIME_LAYOUT(ruby_layout, script)
#define RUBY_WALK(script) RUNTIME_STATE(ruby_walk, script)
#define OBJECT_HEAD_BYTES 40
#define OBJECT_WORDS_BYTES 64
#define SEARCHED_VARIABLES 128
// Like every value below this, it is no object.
#define NO_VARIABLE 1
#define FIRST_OBJECT 4096
// The index of lines ranks this many instructions directly, and the rest in blocks.
#define DIRECT_RANKS 54
#define DIRECT_RANK_BYTES 48
#define RANK_BLOCK 512
#define RANK_BLOCK_BYTES 80

INLINE u64 head_word(struct script_scratch *script, u64 offset)
{
	return *(u64 *)masked((u8 *)script->text, OBJECT_WORDS_BYTES, offset);
}

// Copies the head of an object to `text`, and returns its flags.
INLINE u64 load_head(struct script_scratch *script, u64 object)
{
	read_user(script->text, OBJECT_HEAD_BYTES, object);
	return script->text[0];
}

INLINE int is_memo(u64 flags, u32 kind)
{
	return (flags & (RUBY_TYPE_MASK | RUBY_MEMO_MASK << RUBY_USER_SHIFT)) == (RUBY_MEMO | kind << RUBY_USER_SHIFT);
}

// Where the array whose head is in `text` has its items.
INLINE u64 items_of(struct script_scratch *script, u64 array, u64 flags)
{
	return flags & RUBY_STORAGE_FLAG ? array + RUBY(script)->array_inline : head_word(script, RUBY(script)->array_pointer);
}

GLOBAL int examine_ruby_string(u64 string)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 flags = load_head(script, string);

	// A file may be a pair: as it was named, and its real path.
	if ((flags & RUBY_TYPE_MASK) == RUBY_ARRAY) {
		u64 items = items_of(script, string, flags);

		describe_range(string, OBJECT_HEAD_BYTES);
		describe_range(items, sizeof(u64));
		string = user_word(items);
		flags = load_head(script, string);
	}
	script->is_unshared |= (flags & RUBY_TYPE_MASK) ^ RUBY_STRING;
	describe_range(string, OBJECT_HEAD_BYTES);
	if (flags & RUBY_STORAGE_FLAG)
		return examine(head_word(script, layout->string_pointer), head_word(script, layout->string_length));
	return examine(string + layout->string_inline,
		       layout->string_inline_length ? head_word(script, layout->string_inline_length)
						    : flags >> RUBY_STRING_LENGTH_SHIFT & RUBY_STRING_LENGTH_MASK);
}

// Examines what names an iseq. Returns 0 if it is none.
INLINE int examine_iseq(struct script_scratch *script, u64 iseq)
{
	if (!is_memo(load_head(script, iseq), RUBY(script)->memo_iseq))
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 body = head_word(script, layout->iseq_body);

	if (copy_up_to(script->object, OBJECT_COPY_BYTES, layout->body_bytes, body))
		return 0;

	u64 words = COPIED(u32, script->object, layout->body_words);
	u64 blocks = words > DIRECT_RANKS ? (words - DIRECT_RANKS + RANK_BLOCK - 1) / RANK_BLOCK : 0;

	script->hash = combine(combine(script->hash, COPIED(u64, script->object, layout->body_instructions)), words);
	describe_range(iseq, OBJECT_HEAD_BYTES);
	describe_range(body, layout->body_bytes);
	describe_range(body + layout->body_attributes, layout->body_attributes ? sizeof(u32) : 0);
	examine_ruby_string(COPIED(u64, script->object, layout->body_label));
	examine_ruby_string(COPIED(u64, script->object, layout->body_path));
	examine(COPIED(u64, script->object, layout->body_lines),
		(u64)COPIED(u32, script->object, layout->body_line_count) * layout->line_bytes);
	if (script->examination == HASH_ENDS)
		return 1;
	examine_ruby_string(COPIED(u64, script->object, layout->body_base_label));
	if (COPIED(u32, script->object, layout->body_line_count) > 1)
		examine(COPIED(u64, script->object, layout->body_line_index),
			blocks ? DIRECT_RANK_BYTES + blocks * RANK_BLOCK_BYTES : (words + 8) / 9 * sizeof(u64));
	describe_range(COPIED(u64, script->object, layout->body_instructions), sizeof(u64));
	return 1;
}

INLINE int is_class(u64 flags)
{
	return (flags & RUBY_TYPE_MASK) == RUBY_CLASS || (flags & RUBY_TYPE_MASK) == RUBY_MODULE;
}

INLINE int is_singleton(struct script_scratch *script, u64 flags)
{
	return (flags & RUBY_TYPE_MASK) == RUBY_CLASS && flags & RUBY(script)->class_is_singleton;
}

// 0 if it is no array.
GLOBAL u64 ruby_item(u64 array, u64 offset)
{
	struct script_scratch *script = this_script();
	u64 flags = script ? load_head(script, array) : 0;

	return (flags & RUBY_TYPE_MASK) == RUBY_ARRAY ? user_word(items_of(script, array, flags) + offset) : 0;
}

// The string that an id stands for.
INLINE u64 name_of_id(struct ruby_layout *layout, u64 id)
{
	u64 number = id > layout->last_operator_id ? id >> RUBY_ID_KIND_BITS : id;
	u64 table = user_word((u64)layout->symbols_high << 32 | layout->symbols_low);
	u64 block = ruby_item(table, number / RUBY_BLOCK_IDS * sizeof(u64));
	u64 offset = layout->block_first_name + number % RUBY_BLOCK_IDS * RUBY_SYMBOL_ENTRY_BYTES;

	return layout->block_pointer ? user_word(user_word(block + layout->block_pointer) + offset) : ruby_item(block, offset);
}

// Before 3.2 a class has its variables in a table of hashes, ids and values.
GLOBAL u64 variable_in_table(u64 class, u64 id)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 table = user_word(user_word(class + layout->class_extension) + layout->class_variables);
	u64 count = user_word(table + layout->table_end), entry = user_word(table + layout->table_entries);

	for (u64 index = 0; entry && index < SEARCHED_VARIABLES; index++, entry += 3 * sizeof(u64)) {
		if (index == count)
			return NO_VARIABLE;
		if (read_user(script->text, 3 * sizeof(u64), entry))
			break;
		if (script->text[1] == id)
			return script->text[2];
	}
	return 0;
}

// In 3.2 the high half of its flags is its shape, and each shape adds at most one variable to its parent.
GLOBAL u64 variable_in_shape(u64 class, u64 id)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 shapes = user_word(RUBY_WALK(script)->vm + layout->vm_shapes), shape = user_word(class) >> 32;

	for (int step = 0; step < SEARCHED_VARIABLES; step++) {
		if (copy_up_to(script->text, OBJECT_HEAD_BYTES, layout->shape_bytes, shapes + shape * layout->shape_bytes))
			break;

		u64 count = *(u32 *)masked((u8 *)script->text, 64, layout->shape_count);

		if (!count)
			return NO_VARIABLE;
		if (head_word(script, layout->shape_name) == id)
			return user_word(user_word(class + layout->class_variables) + (count - 1) * sizeof(u64));
		shape = *(u32 *)masked((u8 *)script->text, 64, layout->shape_parent);
	}
	return 0;
}

// A hidden variable of a class, which from 3.3 is a field. 0 if it cannot be read.
INLINE u64 class_variable(struct script_scratch *script, u64 class, u64 id, u64 field)
{
	if (RUBY(script)->class_path)
		return read_user(script->text, sizeof(u64), class + field) ? 0 : script->text[0] ?: NO_VARIABLE;
	return RUBY(script)->vm_shapes ? variable_in_shape(class, id) : variable_in_table(class, id);
}

// Sets `class_name`, as `Classes::name` finds it in user space. Returns 0 if that cannot be told.
GLOBAL int find_class_name(u64 class)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 flags = user_word(class);

	if (is_singleton(script, flags)) {
		RUBY_WALK(script)->name_flags |= RUBY_IS_SINGLETON;
		class = class_variable(script, class, layout->id_attached, layout->class_attached);
		flags = user_word(class);
	}
	if (!is_class(flags) || is_singleton(script, flags))
		return flags != 0;

	u64 path = class_variable(script, class, layout->id_class_path, layout->class_path);

	RUBY_WALK(script)->class_name = path >= FIRST_OBJECT ? path : 0;
	// In 2.6, which has no serial numbers, a class may have a name and no path yet.
	return RUBY_WALK(script)->class_name || (path && layout->definition_serial);
}

// Finds the names that the frame's method adds, and hashes what else it says. Returns 0 on failure.
INLINE int find_method_names(struct script_scratch *script)
{
	if (!load_head(script, RUBY_WALK(script)->method))
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 definition = head_word(script, layout->method_definition);
	u64 owner = head_word(script, layout->method_owner), tag = memo_tag(script, ~owner);
	struct memo *memo = memo_for(script, tag);

	// The flag fits in the low bits of an address.
	if (memo->tag == tag) {
		RUBY_WALK(script)->class_name = memo->value & ~(u64)RUBY_IS_SINGLETON;
		RUBY_WALK(script)->name_flags = memo->value & RUBY_IS_SINGLETON;
	} else if (find_class_name(owner)) {
		*memo = (struct memo){ tag, RUBY_WALK(script)->class_name | RUBY_WALK(script)->name_flags };
	} else {
		return 0;
	}
	script->hash = combine(script->hash, RUBY_WALK(script)->name_flags << 8 | (user_word(definition) & RUBY_DEFINITION_KIND_MASK));
	if (RUBY_WALK(script)->iseq)
		return 1;
	script->hash = combine(script->hash, user_word(definition + layout->definition_function));
	RUBY_WALK(script)->method_name = name_of_id(layout, user_word(definition + layout->definition_id));
	return RUBY_WALK(script)->method_name != 0;
}
