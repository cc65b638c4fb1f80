// Knows a function of PHP by the texts of its name, its class and its file, and by no address.
//
// Without opcache each request compiles its code anew, at the addresses of other code. With such keys that never
// gets an old name, and is not described again.
#pragma once
#include "scripts/naming.h"

struct php_walk {
	u64 globals;
	u64 cursor;    // the frame to read next
	u64 running;   // the frame before it, if that is a generator's
	// Unless 0, these come first.
	u64 generator, frameless, frameless_handler;
	u64 op_in_register;
	// Of the frame at hand. The leaf's depth is 1, and each address may be 0.
	u64 depth, flags, function, name, class, file, handler;
	u64 identity;
};

#define PHP(script) RUNTIME_LAYOUT(php_layout, script)
#define PHP_WALK(script) RUNTIME_STATE(php_walk, script)

// In place of a hash, which has neither bit.
enum { PHP_NO_STRING = 1, PHP_NOT_RESIDENT = 2 };

// Describes a string, or the name of a class, or else returns the hash of its text.
GLOBAL u64 examine_php_text(u64 address, u64 is_class)
{
	struct script_scratch *script = this_script();

	if (!script || !address)
		return 0;

	// Many frames of a stack have the same class and file.
	u64 tag = memo_tag(script, address), string = address;
	struct memo *memo = memo_for(script, tag);

	if (memo->tag == tag && script->examination != DESCRIBE)
		return memo->value;
	if (is_class) {
		add_range(script, address + PHP(script)->class_name, sizeof(u64));
		string = user_word(address + PHP(script)->class_name);
	}
	if (read_user(script->text, PHP_STRING_TEXT, string))
		return PHP_NOT_RESIDENT;
	if ((((u8 *)script->text)[PHP_STRING_FLAGS] & PHP_TYPE_MASK) != PHP_TYPE_STRING)
		return PHP_NO_STRING;

	u64 length = script->text[PHP_STRING_LENGTH / sizeof(u64)];

	length = length < PHP_MAX_TEXT_BYTES ? length : PHP_MAX_TEXT_BYTES;
	if (script->examination == DESCRIBE)
		return examine(string, PHP_STRING_TEXT + length);
	script->examination = HASH_ALL;
	script->hash = script->is_unshared = 0;
	examine(string + PHP_STRING_TEXT, length);
	script->examination = HASH_ENDS;
	*memo = (struct memo){ tag, script->is_unshared ? PHP_NOT_RESIDENT : script->hash << 2 };
	return memo->value;
}

// Yields the frame at hand. Returns 0 if its function has been freed.
INLINE int yield_php_frame(u32 line, u32 flags)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct php_walk *walk = PHP_WALK(script);
	u64 name = examine_php_text(walk->name, 0), class = examine_php_text(walk->class, 1);
	u64 file = examine_php_text(walk->file, 0), faults = name | class | file;

	if (faults & PHP_NO_STRING)
		return 0;
	walk->identity = combine(combine(hash_pair(name, class), file), walk->handler);
	// A worker maps a page of opcache's memory only when it first touches it. User space then reads the text, which
	// maps the page. Such a key serves for one sample.
	if (faults & PHP_NOT_RESIDENT)
		walk->identity = combine(combine(hash_pair(walk->name, walk->class), walk->file), state->header.time);
	script->may_share = !(faults & PHP_NOT_RESIDENT);
	yield_frame(script, code_key(state, walk->identity), line, flags);
	return 1;
}

// `code` is the string of the file, and `owner` the class. `names` has the string of the name, and the native function.
GLOBAL int describe_php(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct php_walk *walk = PHP_WALK(script);

	if (script->examination == HASH_ALL) {
		script->hash = walk->identity;
		return 0;
	}
	script->description.code = walk->file;
	script->description.owner = walk->class;
	script->description.names[0] = walk->name;
	script->description.names[1] = walk->handler;
	examine_php_text(walk->name, 0);
	examine_php_text(walk->class, 1);
	examine_php_text(walk->file, 0);
	return 0;
}
