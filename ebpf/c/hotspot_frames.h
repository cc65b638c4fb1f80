// Gives the frames of HotSpot their keys.
#pragma once
#include "jit.h"

#define HOTSPOT(script) ((struct hotspot_offsets *)(script)->recipe.layout)
#define CONSTANT_HEAD_BYTES 64
#define STUB_NAME_BYTES 64

// The word at `address`, which also goes into the description that is being made.
INLINE u64 described_word(struct script_scratch *script, u64 address)
{
	if (script->visit == DESCRIBE)
		excerpt(address, sizeof(u64));
	return user_word(address);
}

// Visits the symbol that `place` points to. Each has a random number, which tells it from a successor.
GLOBAL int examine_symbol(u64 place)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct hotspot_offsets *layout = HOTSPOT(script);
	u64 symbol = described_word(script, place), head = user_word(symbol);

	script->hash = combine(combine(script->hash, symbol), head & layout->symbol_mask);
	if (script->visit == DESCRIBE)
		excerpt(symbol, layout->symbol_text + (u16)(head >> layout->symbol_length * 8));
	return head != 0;
}

// Visits what names a method. Returns the address of its bytecode, or 0 if it is no method.
GLOBAL u64 examine_method(u64 method)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct hotspot_offsets *layout = HOTSPOT(script);
	u64 constant = described_word(script, method + layout->method_constant);

	if (read_user(script->object, CONSTANT_HEAD_BYTES, constant))
		return 0;

	u64 pool = COPIED(u64, script->object, layout->constant_pool);
	u64 holder = described_word(script, pool + layout->pool_holder);
	u64 bytes = COPIED(u32, script->object, layout->constant_words) * sizeof(u64);
	u64 lines = layout->constant_bytes + COPIED(u16, script->object, layout->constant_code_bytes);
	u64 name = pool + layout->pool_bytes + COPIED(u16, script->object, layout->constant_name) * sizeof(u64);

	script->hash = combine(hash_pair(method, constant), bytes << 32 | lines);
	if (!examine_symbol(holder + layout->class_name) || !examine_symbol(name))
		return 0;
	if (script->visit == DESCRIBE) {
		u16 file = described_word(script, layout->pool_file ? pool + layout->pool_file : holder + layout->class_file);

		if (file)
			examine_symbol(pool + layout->pool_bytes + file * sizeof(u64));
		excerpt(constant, layout->constant_bytes);
		excerpt(constant + lines, bytes - lines < EXCERPT_BYTES ? bytes - lines : EXCERPT_BYTES);
	}
	return constant + layout->constant_bytes;
}

// `instruction` is the address of the bytecode that is being run. Returns 0 if `method` is none.
INLINE int add_interpreted_frame(struct script_scratch *script, struct scratch *state, u64 method, u64 instruction)
{
	if (!method)
		return 0;
	if (method != script->last_code) {
		script->last_code = 0;
		if (!(script->cursor = examine_method(method)))
			return 0;
		script->last_code = method;
		script->last_identity = code_key(state, script->hash);
	}
	if (begin_description(script, script->last_identity, method, JAVA_METHOD)) {
		examine_method(method);
		send_description();
	}
	instruction -= script->cursor;
	add_script_frame(script, script->last_identity, instruction >> 16 ? NO_POSITION : instruction,
			 anchored(state->header.user_frames, 0));
	return 1;
}

// No two nmethods of a JVM have the same compile id.
INLINE void add_compiled_frame(struct script_scratch *script, struct scratch *state, u64 blob, u32 position)
{
	u64 owner = user_word(blob + HOTSPOT(script)->compile_id) << 32 | JAVA_NMETHOD;
	u64 key = code_key(state, hash_pair(blob, owner));

	if (begin_description(script, key, blob, owner)) {
		script->needs_reader = 1;
		send_description();
	}
	add_script_frame(script, key, position, anchored(state->header.user_frames, 0));
}

// `name` is the address of a constant, or 0 for the interpreter.
GLOBAL int add_stub_frame(u64 name)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 key = code_key(state, hash_pair(name, JAVA_STUB));

	if (begin_description(script, key, name, JAVA_STUB)) {
		long bytes = read_user_string(script->text, STUB_NAME_BYTES, name);

		excerpt(name, bytes > 0 ? bytes : 0);
		send_description();
	}
	add_script_frame(script, key, 0, anchored(state->header.user_frames, 0));
	return 0;
}
