// Finds the Erlang function at an address, and gives it a key.
#pragma once
#include "scripts/naming.h"
#ifdef TARGET_ARM64
#include "runtimes/erlang/arm64/code.h"
#endif

// `struct ranges`, of which the BEAM has one for each code index.
#define BEAM_RANGES_BYTES 32
#define BEAM_SEARCH_STEPS 20
#define BEAM_ATOM_SHIFT 6
#define BEAM_ATOMS_PER_SEGMENT 1024
#define BEAM_SHORT_BINARY_BYTES 64
#define BEAM_CELL_BYTES 16

struct erlang_span {
	u64 start, end;
};

struct erlang_walk {
	u64 process, normal_exit;
	struct erlang_span heap; // the stack grows down from its end
	u64 running;		 // an address in the generated code that runs, or that has called C
	u64 first_slot, slot, last_return, stray_words;
	struct { u64 table, count; } modules;
	// Of the function that was found last.
	u64 module, index;
	struct erlang_span range, code;
	struct { u64 module, function, arity; } name;
	struct { u64 files, location_bytes, locations, first_start; } lines;
};

#define ERLANG(script) RUNTIME_LAYOUT(erlang_offsets, script)
#define ERLANG_WALK(script) RUNTIME_STATE(erlang_walk, script)

INLINE int in_erlang_heap(struct erlang_walk *walk, u64 address)
{
	return address - walk->heap.start <= walk->heap.end - walk->heap.start;
}

// The last entry of a sorted table whose first word is no greater than `address`, or else the first entry.
GLOBAL u64 search_erlang_table(u64 entry, u64 count, u64 entry_bytes, u64 address)
{
	for (int step = 0; step < BEAM_SEARCH_STEPS && count > 1; step++) {
		u64 middle = entry + count / 2 * entry_bytes;

		entry = user_word(middle) <= address ? middle : entry;
		count -= count / 2;
	}
	return entry;
}

// Examines the lines of the function that was found last. A module that is loaded again may differ only in those.
GLOBAL int examine_erlang_lines(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 table = user_word(walk->module + BEAM_MODULE_LINES), place = table + BEAM_LINES_HEAD_BYTES + walk->index * sizeof(u64);
	struct erlang_span starts;

	if (!table || read_user(&walk->lines, sizeof walk->lines, table) || read_user(&starts, sizeof starts, place))
		return 0;

	u64 bytes = (u32)walk->lines.location_bytes, count = (starts.end - starts.start) / sizeof(u64);
	u64 locations = walk->lines.locations + (starts.start - walk->lines.first_start) / sizeof(u64) * bytes;
	u64 file = walk->lines.files + (bytes == sizeof(u32) ? (u32)user_word(locations) >> BEAM_FILE_SHIFT : 0) * sizeof(u64);
	u64 text = user_word(file);

	script->hash = combine(script->hash, text);
	examine(locations, count * bytes);
	if (script->examination != DESCRIBE)
		return 0;

	// A file's name is a list among the module's literals, whose cells run downwards.
	u64 end = (text & ~7ULL) + BEAM_CELL_BYTES, before = end - user_word(walk->module + BEAM_MODULE_LITERALS);

	before = before < MAX_RANGE_BYTES ? before : MAX_RANGE_BYTES;
	describe_range(table, sizeof walk->lines);
	describe_range(place, sizeof starts);
	describe_range(file, sizeof text);
	describe_range(end - before, before);
	describe_range(starts.start, count * sizeof(u64));
	return 0;
}

#ifndef TARGET_ARM64
// A module's last function is followed by jumps to the shared fragments, which its table counts as part of it.
INLINE int is_erlang_veneer(u64 address)
{
	u16 code = user_word(address);

	return (u8)code == 0xe9 || code == 0xe940 || code == 0x25ff;
}
#endif

// Says whether the address is in a function. The position is the low half of the address.
INLINE int yield_erlang_frame(struct script_scratch *script, struct scratch *state, u64 address)
{
	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 tag = memo_tag(script, address);
	struct memo *memo = memo_for(script, tag);

	if (memo->tag == tag) {
		add_script_frame(script, memo->value, address, 0);
		return 1;
	}
	if (address - walk->range.start >= walk->range.end - walk->range.start) {
		read_user(&walk->range, sizeof walk->range,
			  search_erlang_table(walk->modules.table, walk->modules.count, sizeof walk->range, address));
		if (address - walk->range.start >= walk->range.end - walk->range.start)
			return 0;
	}

	u64 table = walk->range.start + ERLANG(script)->module_functions, count = user_word(walk->range.start);
	u64 entry = search_erlang_table(table, count, sizeof(u64), address);

	walk->index = (entry - table) / sizeof(u64);
	read_user(&walk->code, sizeof walk->code, entry);
	// Tracing leaves pointers to the heads of functions on the stack.
	if (script->count && address - walk->code.start < BEAM_FUNCTION_HEAD_BYTES)
		return 0;
	if (!script->count && walk->index + 1 == count && is_erlang_veneer(address))
		return 0;
	walk->module = walk->range.start;
	// The code was written through another mapping, so a page of this one may be absent. User space then reads it in.
	if (address - walk->code.start >= walk->code.end - walk->code.start ||
	    read_user(&walk->name, sizeof walk->name, walk->code.start + BEAM_FUNCTION_NAME)) {
		walk->code.start = 0;
		yield_frame(script, code_key(state, hash_pair(address, state->header.time)), address, 0);
		return 1;
	}
	script->hash = combine(hash_pair(walk->code.start, walk->code.end), walk->name.arity);
	script->hash = combine(combine(script->hash, walk->name.module), walk->name.function);
	examine_erlang_lines();
	script->memo_tag = tag;
	yield_frame(script, code_key(state, script->hash), address, 0);
	return 1;
}

// Returns the address and the length of the atom's text.
GLOBAL u64 describe_erlang_atom(u64 term)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 index = term >> BEAM_ATOM_SHIFT, segments = user_word(state->header.program_start + ERLANG(script)->atom_segments);
	u64 segment = user_word(segments + index / BEAM_ATOMS_PER_SEGMENT * sizeof(u64));
	u64 atom = user_word(segment + index % BEAM_ATOMS_PER_SEGMENT * sizeof(u64));
	u64 length = (u16)user_word(atom + BEAM_ATOM_LENGTH), text = user_word(atom + BEAM_ATOM_TEXT), binary = text & ~7ULL;

	// A longer binary points to its text, with flags in the low bits.
	if (ERLANG(script)->has_binary_atoms)
		text = length <= BEAM_SHORT_BINARY_BYTES ? binary + BEAM_SHORT_BINARY_TEXT : user_word(binary + 8) & ~3ULL;
	describe_range(text, length);
	return length << BEAM_LENGTH_SHIFT | text;
}

// `code` is the module. `owner` has the function's index, and above that the place of the module's table.
GLOBAL int describe_erlang(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 table = ERLANG(script)->module_functions, bytes = walk->code.end - walk->code.start;

	script->description.code = walk->module;
	script->description.owner = table << 32 | (u32)walk->index;
	if (!walk->code.start) {
		script->description.names[1] = script->yielded.position;
		script->needs_process = 1;
		return 0;
	}
	describe_range(walk->module + BEAM_MODULE_LINES, sizeof(u64));
	describe_range(walk->module + table + walk->index * sizeof(u64), sizeof walk->code);
	describe_range(walk->code.start, BEAM_FUNCTION_HEAD_BYTES);
	script->description.names[0] = describe_erlang_atom(walk->name.module);
	script->description.names[1] = describe_erlang_atom(walk->name.function);
	examine_erlang_lines();
	// Its instructions say where its frame may have stale words.
	describe_range(walk->code.start, bytes < MAX_RANGE_BYTES ? bytes : MAX_RANGE_BYTES);
	if (bytes > MAX_RANGE_BYTES)
		describe_range(walk->code.start + MAX_RANGE_BYTES, bytes - MAX_RANGE_BYTES);
	return 0;
}
