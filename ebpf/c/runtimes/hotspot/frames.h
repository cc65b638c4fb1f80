// Gives the frames of HotSpot their keys.
#pragma once
#include "scripts/naming.h"

struct hotspot_walk {
	// What the description of the frame at hand is to have.
	u64 code, owner;
	// What the last interpreted frame found, which holds for another of the same method.
	u64 last_method, last_key, last_bytecode;
	// Of a virtual thread: while its frames on the heap are walked, where those of this chunk end.
	u64 chunk_end, next_chunk;
	// The stack pointer with which its carrier has entered it.
	u64 entry;
	// The caller of the innermost Java frame, if that has called native code.
	u64 first_caller;
};

#define HOTSPOT(script) RUNTIME_LAYOUT(hotspot_offsets, script)
#define HOTSPOT_WALK(script) RUNTIME_STATE(hotspot_walk, script)
#define CONSTANT_HEAD_BYTES 64
#define STUB_NAME_BYTES 64

// The word at `address`, which also goes into the description that is being made.
INLINE u64 described_word(struct script_scratch *script, u64 address)
{
	add_range(script, address, sizeof(u64));
	return user_word(address);
}

// Examines the symbol that `place` points to. Each has a random number, which tells it from a successor.
GLOBAL int examine_symbol(u64 place)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct hotspot_offsets *layout = HOTSPOT(script);
	u64 symbol = described_word(script, place), head = user_word(symbol);

	script->hash = combine(combine(script->hash, symbol), head & layout->symbol_mask);
	add_range(script, symbol, layout->symbol_text + (u16)(head >> layout->symbol_length * 8));
	return head != 0;
}

// Examines what names a method. Returns the address of its bytecode, or 0 if it is no method.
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
	if (script->examination == DESCRIBE) {
		u16 file = described_word(script, layout->pool_file ? pool + layout->pool_file : holder + layout->class_file);

		if (file)
			examine_symbol(pool + layout->pool_bytes + file * sizeof(u64));
		describe_range(constant, layout->constant_bytes);
		describe_range(constant + lines, bytes - lines < MAX_RANGE_BYTES ? bytes - lines : MAX_RANGE_BYTES);
	}
	return constant + layout->constant_bytes;
}

INLINE void yield_java_frame(struct script_scratch *script, u64 key, u64 code, u64 owner, u32 position)
{
	HOTSPOT_WALK(script)->code = code;
	HOTSPOT_WALK(script)->owner = owner;
	yield_frame(script, key, position, 0);
}

// `instruction` is the address of the bytecode that is being run, and the position counts bytes into the
// bytecode. Returns 0 if `method` is none.
INLINE int yield_interpreted_frame(struct script_scratch *script, struct scratch *state, u64 method, u64 instruction)
{
	struct hotspot_walk *walk = HOTSPOT_WALK(script);

	if (!method)
		return 0;
	if (method != walk->last_method) {
		walk->last_method = 0;
		if (!(walk->last_bytecode = examine_method(method)))
			return 0;
		walk->last_method = method;
		walk->last_key = code_key(state, script->hash);
	}
	instruction -= walk->last_bytecode;
	yield_java_frame(script, walk->last_key, method, JAVA_METHOD, instruction >> 16 ? JAVA_NO_POSITION : instruction);
	return 1;
}

// No two nmethods of a JVM have the same compile id. The position counts bytes into the nmethod.
INLINE void yield_compiled_frame(struct script_scratch *script, struct scratch *state, u64 blob, u32 position)
{
	u64 owner = user_word(blob + HOTSPOT(script)->compile_id) << 32 | JAVA_NMETHOD;

	yield_java_frame(script, code_key(state, hash_pair(blob, owner)), blob, owner, position);
}

// `name` is the address of a constant, or 0 for the interpreter.
INLINE void yield_stub_frame(struct script_scratch *script, struct scratch *state, u64 name)
{
	yield_java_frame(script, code_key(state, hash_pair(name, JAVA_STUB)), name, JAVA_STUB, 0);
}

GLOBAL int describe_hotspot(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct hotspot_walk *walk = HOTSPOT_WALK(script);

	script->description.code = walk->code;
	script->description.owner = walk->owner;
	if (walk->owner == JAVA_METHOD) {
		examine_method(walk->code);
	} else if (walk->owner == JAVA_STUB) {
		long bytes = read_user_string(script->text, STUB_NAME_BYTES, walk->code);

		describe_range(walk->code, bytes > 0 ? bytes : 0);
	} else {
		script->needs_process = 1;
	}
	return 0;
}
