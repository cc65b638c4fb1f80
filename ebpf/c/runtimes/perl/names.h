// Examines what names a frame of Perl: its sub, the package of that, and the file of its statement.
//
// Nothing tells a sub from a later one at its address, so the texts are read for every sample.
#pragma once
#include "runtimes/perl/lines.h"

// The name of a file's glob begins with `_<`.
#define PERL_FILE_GLOB_PREFIX 2

// The head of a value, or SV.
struct perl_value {
	u64 body;
	u32 references, flags;
	u64 content;
};

#define PERL_VALUE(script) ((struct perl_value *)(script)->text)

// Copies a value's head to `text`, and returns its type.
INLINE u32 load_perl_value(struct script_scratch *script, u64 value)
{
	read_user(script->text, sizeof(struct perl_value), value);
	return (u8)PERL_VALUE(script)->flags;
}

// Finds the file and the line of the walk's statement, and what tells its call from others.
GLOBAL int load_perl_place(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	walk->file = walk->line = walk->call_site = 0;
	if (!walk->cop)
		return 1;
	if (copy_up_to(script->object, OBJECT_COPY_BYTES, layout->cop_bytes, walk->cop))
		return 0;

	u32 bits = COPIED(u16, script->object, layout->op_bits);

	// The compiler has one statement for all that it is at work on, so it tells only of the innermost file.
	if ((bits & layout->op_type_mask) == PERL_OP_NULL && walk->is_past_compilation)
		return 1;
	walk->line = COPIED(u32, script->object, layout->cop_line);
	walk->file = COPIED(u64, script->object, layout->cop_file);
	if (layout->has_file_globs && walk->file)
		walk->file = user_word(user_word(walk->file) + layout->glob_name) + PERL_HEK_TEXT + PERL_FILE_GLOB_PREFIX;
	if (walk->return_op && bits & layout->op_has_sibling && walk->visited_ops < PERL_MAX_VISITED_OPS) {
		u64 statement = (u64)COPIED(u32, script->object, layout->cop_sequence) << 32 | walk->line;

		walk->cursor = COPIED(u64, script->object, layout->op_sibling);
		walk->sought_op = walk->return_op;
		walk->call_site = combine(hash_pair(walk->cop, walk->return_op), statement) | 1;
	}
	return 1;
}

// The HEK of a package's name, or 0 if it has lost that.
INLINE u64 perl_package_name(struct script_scratch *script, u64 stash)
{
	struct perl_layout *layout = PERL(script);
	struct perl_value *value = PERL_VALUE(script);

	if (!stash || load_perl_value(script, stash) != layout->type_hash || !(value->flags & layout->hash_has_extension))
		return 0;

	// Before 5.36 it follows the buckets.
	u64 extension = layout->hash_extension ? value->body + layout->hash_extension
					       : value->content + (user_word(value->body + layout->hash_last_bucket) + 1) * sizeof(u64);

	copy_up_to(script->object, OBJECT_COPY_BYTES, layout->extension_name_count + sizeof(u32), extension);

	u64 name = COPIED(u64, script->object, layout->extension_name);

	return name && COPIED(u32, script->object, layout->extension_name_count) ? user_word(name) : name;
}

// For the frame at hand. Says whether its sub is one.
GLOBAL int find_perl_names(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	walk->name = walk->package = 0;
	if (!walk->cv)
		return 1;

	u32 type = load_perl_value(script, walk->cv);

	if ((type != layout->type_sub && type != layout->type_format) ||
	    copy_up_to(script->object, OBJECT_COPY_BYTES, layout->cv_bytes, PERL_VALUE(script)->body))
		return 0;

	u32 flags = COPIED(u32, script->object, layout->cv_flags);
	u64 stash = COPIED(u64, script->object, layout->cv_stash);

	walk->name = COPIED(u64, script->object, layout->cv_glob);
	if (walk->name && !(flags & layout->cv_is_named)) {
		if (load_perl_value(script, walk->name) != layout->type_glob)
			return 0;

		// A glob that is an alias has the name of its original.
		u64 original = user_word(PERL_VALUE(script)->content + layout->slots_glob);
		u64 body = original && original != walk->name ? user_word(original) : PERL_VALUE(script)->body;

		walk->name = user_word(body + layout->glob_name);
		stash = user_word(body + layout->glob_stash);
	}
	if (flags & layout->cv_is_lexical)
		walk->code = PERL_LEXICAL_SUB;
	else
		walk->package = perl_package_name(script, stash);
	return 1;
}

INLINE void examine_perl_hek(u64 hek)
{
	u64 length = hek ? user_word(hek) >> 8 * PERL_HEK_LENGTH : 0;

	if (hek)
		examine(hek, PERL_HEK_TEXT + (length < PERL_MAX_TEXT_BYTES ? length + 2 : PERL_MAX_TEXT_BYTES));
}

// Sets `is_unshared` if a text cannot be read.
GLOBAL int examine_perl_names(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct perl_walk *walk = PERL_WALK(script);

	if (script->examination != DESCRIBE) {
		long bytes = walk->file ? read_user_string(script->ranges, PERL_MAX_TEXT_BYTES, walk->file) : 0;

		script->is_unshared |= bytes < 0;
		walk->file_bytes = bytes;
		script->examination = HASH_ALL;
	}
	examine_perl_hek(walk->name);
	examine_perl_hek(walk->package);
	if (walk->file)
		examine(walk->file, walk->file_bytes);
	if (script->examination != DESCRIBE)
		script->examination = HASH_ENDS;
	return 0;
}
