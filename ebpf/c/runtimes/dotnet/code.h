// Finds the method at an address, by the tables that .NET keeps for its own stack walks.
#pragma once
#include "scripts/naming.h"

// How to leave a frame. Both distances count from the stack pointer, or else from the frame pointer.
struct frame_shape {
	s32 return_slot;
	s32 frame_slot; // where the caller's frame pointer is, if it is saved
	u16 is_frame_saved;
	u16 is_by_frame_pointer;
};

struct dotnet_walk {
	u64 function; // of the frame at hand
	struct frame_shape shape;
	u32 next_code; // among its unwind codes

	// What the last search has found.
	u64 section, is_collectible;
	u64 method_start; // 0 in a ReadyToRun image
	u64 base, functions, low, high;
	u64 found_function;
	struct runtime_function entry;
};

enum found_code { CODE_UNREADABLE, CODE_FOREIGN, CODE_STUB, CODE_METHOD };

struct range_fragment {
	u64 next, start, end, section;
};

struct range_section {
	u64 start, end, flags, manager, module, heap;
};

struct nibble_map {
	u64 base, units;
};

#define DOTNET(script) RUNTIME_LAYOUT(dotnet_layout, script)
#define DOTNET_WALK(script) RUNTIME_STATE(dotnet_walk, script)

#define COLLECTIBLE 1ULL // in the pointers of the range map, and in a section's flags
#define SECTION_IS_HEAP 2
#define MAX_FRAGMENTS 8
#define HEAP_NIBBLE_MAP 32
#define HEADER_FUNCTION_COUNT 32
#define HEADER_FUNCTIONS 36
// In place of a header, a block of stubs has a small number.
#define LAST_STUB_KIND 15
#define FUNCTION_SEARCH_STEPS 24

// A unit of the nibble map has a nibble for each bucket, the first at its high end: 0, or where a method starts.
#define BUCKET_BYTES 32
#define UNIT_BYTES (8 * BUCKET_BYTES)
#define MAX_METHOD_UNITS 1024
#define EMPTY_UNIT 1

// Leaves it in `section`. Returns CODE_STUB for any address that a section holds.
GLOBAL int find_range_section(u64 address)
{
	struct script_scratch *script = this_script();
	struct range_fragment fragment;

	if (!script)
		return CODE_UNREADABLE;

	u64 entry = DOTNET(script)->range_map;

	for (int level = 0; level < DOTNET_MAP_LEVELS; level++) {
		if (read_user(&fragment.next, sizeof entry, entry + (u8)(address >> (DOTNET_MAP_TOP_SHIFT - 8 * level)) * sizeof entry))
			return CODE_UNREADABLE;
		if (!(entry = fragment.next & ~COLLECTIBLE))
			return CODE_FOREIGN;
	}
	for (int count = 0; count < MAX_FRAGMENTS && entry; count++) {
		if (read_user(&fragment, sizeof fragment, entry))
			return CODE_UNREADABLE;
		if (fragment.start <= address && address < fragment.end) {
			DOTNET_WALK(script)->section = fragment.section;
			return CODE_STUB;
		}
		entry = fragment.next & ~COLLECTIBLE;
	}
	return CODE_FOREIGN;
}

// The last method that starts in the unit with this offset, and not after it. Also gives an offset, or EMPTY_UNIT.
GLOBAL u64 start_in_unit(u64 units, u64 offset)
{
	struct script_scratch *script = this_script();
	u64 place = units + offset / UNIT_BYTES * sizeof(u32), word;

	if (!script || read_through(&script->windows[0], &word, place & ~7))
		return EMPTY_UNIT;

	u32 unit = word >> place % sizeof word * 8;

	if (DOTNET(script)->has_nibble_pointers && unit % 16 > 8)
		return unit - unit % 16 + (unit % 16 - 9) * 4;
	for (u64 bucket = 0; bucket < 8; bucket++, unit >>= 4) {
		u64 start = offset - offset % UNIT_BYTES + (7 - bucket) * BUCKET_BYTES + unit % 16 * 4 - 4;

		if (unit % 16 && start <= offset)
			return start;
	}
	return EMPTY_UNIT;
}

INLINE u64 find_method_start(u64 heap, u64 address)
{
	struct nibble_map map;

	if (read_user(&map, sizeof map, heap + HEAP_NIBBLE_MAP))
		return 0;

	u64 offset = address - map.base;

	for (int count = 0; count < MAX_METHOD_UNITS && (s64)offset >= 0; count++) {
		u64 start = start_in_unit(map.units, offset);

		if (start != EMPTY_UNIT)
			return map.base + start;
		offset = offset - offset % UNIT_BYTES - 1;
	}
	return 0;
}

// One step of a binary search. Says whether another is needed.
GLOBAL int halve_functions(u64 offset)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct dotnet_walk *walk = DOTNET_WALK(script);
	u64 middle = (walk->low + walk->high) / 2;

	if (walk->low >= walk->high || read_user(&walk->entry, sizeof walk->entry, walk->functions + middle * sizeof walk->entry))
		return 0;
	if (offset < walk->entry.begin) {
		walk->high = middle;
	} else if (offset >= walk->entry.end) {
		walk->low = middle + 1;
	} else {
		walk->low = middle;
		walk->found_function = walk->base + walk->entry.begin;
		return 0;
	}
	return 1;
}

// Returns a found_code. For a method, `function` is the part of it that holds the address.
GLOBAL int find_managed_code(u64 address)
{
	struct script_scratch *script = this_script();
	int found = find_range_section(address);
	struct range_section section;

	if (!script || found != CODE_STUB)
		return found;

	struct dotnet_walk *walk = DOTNET_WALK(script);

	walk->found_function = walk->method_start = walk->low = 0;
	if (read_user(&section, sizeof section, walk->section))
		return CODE_UNREADABLE;
	walk->is_collectible = section.flags & COLLECTIBLE;
	if (section.flags & SECTION_IS_HEAP) {
		if (!(walk->method_start = find_method_start(section.heap, address)))
			return CODE_STUB;

		u64 header, count_and_first;

		if (read_user(&header, sizeof header, walk->method_start - sizeof header))
			return CODE_UNREADABLE;
		if (header <= LAST_STUB_KIND)
			return CODE_STUB;
		if (read_user(&count_and_first, sizeof count_and_first, header + HEADER_FUNCTION_COUNT))
			return CODE_UNREADABLE;
		walk->functions = header + HEADER_FUNCTIONS;
		walk->high = (u32)count_and_first;
		walk->base = walk->method_start - (count_and_first >> 32);
	} else if (section.module) {
		u64 table = user_word(section.module + DOTNET(script)->module_ready_to_run) + DOTNET(script)->image_functions;

		walk->base = section.start;
		walk->functions = user_word(table);
		walk->high = (u32)user_word(table + sizeof table);
	} else {
		return CODE_STUB;
	}
	for (int step = 0; step < FUNCTION_SEARCH_STEPS && halve_functions(address - walk->base); step++)
		;
	walk->function = walk->found_function;
	return walk->function ? CODE_METHOD : walk->low < walk->high ? CODE_UNREADABLE : CODE_STUB;
}

// For compiled code that was just found. Fills in the description, and returns what tells the method from any
// successor: the text of a dynamic method's name, or else the number of its assembly's allocator.
GLOBAL u64 identify_method(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct dotnet_layout *layout = DOTNET(script);
	struct dotnet_walk *walk = DOTNET_WALK(script);
	struct description_header *description = &script->description;
	u64 method = user_word(user_word(walk->method_start - sizeof method) + DOTNET_HEADER_METHOD), head = user_word(method);

	description->owner = walk->method_start;
	if ((head >> DOTNET_METHOD_KIND_SHIFT) % 8 == DOTNET_DYNAMIC_METHOD) {
		u64 name = user_word(method + layout->method_name);
		long bytes = read_user_string(script->text, DOTNET_NAME_BYTES, name);

		description->flags = DOTNET_DYNAMIC;
		description->names[0] = name;
		script->hash = 0;
		examine(name, bytes > 0 ? bytes : 0);
		return script->hash;
	}

	u64 table = user_word(method - DOTNET_CHUNK_BYTES - (u8)(head >> 16) * sizeof head);
	u64 allocator = user_word(user_word(table + DOTNET_TABLE_MODULE) + layout->module_allocator);

	description->flags = DOTNET_COMPILED;
	description->names[0] = method;
	description->names[1] = user_word(allocator + layout->allocator_number);
	return combine(hash_pair(table, (u16)head % 4096), combine(description->names[1], method));
}
