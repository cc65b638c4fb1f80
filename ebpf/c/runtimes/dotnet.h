// Steps over the frames of .NET: compiled by its JIT, ReadyToRun, and those of stubs.
#pragma once
#include "abi/abi.h"

// It has an address of one process, so the mappings of that process's code name the configuration.
struct dotnet_layout {
	u64 range_map; // from any address to the range section that holds it
	u32 module_allocator, module_ready_to_run, allocator_number, image_functions, method_name;
	u32 has_nibble_pointers; // from .NET 10, a unit of the nibble map may hold a method's address
};

// The offsets and constants that all releases share.
enum dotnet_constant {
	DOTNET_MAP_TOP_SHIFT = 49,
	DOTNET_MAP_LEVELS = 5,
	DOTNET_FRAGMENT_SECTION = 24,
	DOTNET_SECTION_MODULE = 32,
	DOTNET_HEADER_METHOD = 24,
	DOTNET_CHUNK_BYTES = 24,
	DOTNET_TABLE_MODULE = 24,
	DOTNET_METHOD_KIND_SHIFT = 48,
	DOTNET_DYNAMIC_METHOD = 7,
	DOTNET_NAME_BYTES = 256,
};

// A description's `code` is where a method or one of its funclets begins. Its flags say what the rest is.
enum dotnet_code {
	DOTNET_READY_TO_RUN, // `owner` is the range section, and `names[0]` the function's index
	DOTNET_COMPILED,     // `owner` is where the method begins, and `names` are its MethodDesc and its allocator's number
	DOTNET_DYNAMIC,      // `owner` is the same, and `names[0]` is its name
};

// In the flags of a frame and of a description: the code can be freed, and was found only after its sample.
#define DOTNET_FOUND_LATE 0x80

// A method or a funclet, by offsets from the start of its image or heap.
struct runtime_function {
	u32 begin, end, unwind_info;
};

#ifndef LAYOUT_ONLY
#ifdef TARGET_ARM64
RUNTIME(dotnet) = {};
#else
#include "native/rule_cache.h"
#include "runtimes/dotnet/x86_64.h"

// The process seldom touches its unwind tables, and only a read from user space brings their pages in.
#ifdef __bpf__
#define OUTCOME_NOT_RESIDENT OUTCOME_MISS
#define LATENESS(state) 0
#else
#define OUTCOME_NOT_RESIDENT OUTCOME_UNKNOWN_CODE
#define LATENESS(state) ((state)->header.flags & FLAG_STILL_BLOCKED ? 0 : DOTNET_FOUND_LATE)
#endif

// What is kept of a return address in the cache of rules, under a tag that no native frame has.
struct cached_frame {
	struct frame_shape shape;
	u32 offset; // in its function
};

INLINE struct cached_frame *frame_in(struct cached_rule *cached)
{
	_Static_assert(sizeof(struct cached_frame) <= sizeof cached->rule, "it takes the place of a rule");
	return (struct cached_frame *)&cached->rule;
}

// A frame's position is the low half of its address.
GLOBAL int unwind_dotnet(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return OUTCOME_UNKNOWN_CODE;

	struct dotnet_walk *walk = DOTNET_WALK(script);
	u64 address = state->regs.pc, tag = hash_pair(state->header.process_key, address);
	struct cached_rule *cached = is_leaf(&state->regs) ? 0 : cached_rule(tag);

	if (cached && cached->tag == tag) {
		walk->shape = frame_in(cached)->shape;
		walk->function = address - frame_in(cached)->offset;
		yield_frame(script, code_key(state, walk->function), address, 0);
		return leave_managed_frame();
	}

	int found = find_managed_code(address);

	if (found == CODE_UNREADABLE)
		return OUTCOME_NOT_RESIDENT;
	if (found != CODE_METHOD) {
		if (is_leaf(&state->regs) && leave_stub(found == CODE_STUB)) {
			add_script_frame(script, 0, 0, 0);
			return OUTCOME_CONTINUE;
		}
		return found == CODE_STUB ? OUTCOME_NO_UNWIND_INFO : OUTCOME_BY_FRAME_POINTER;
	}
	if (!find_frame_shape())
		return OUTCOME_NOT_RESIDENT;
	if (walk->is_collectible) {
		yield_frame(script, code_key(state, combine(identify_method(), walk->function)), address, LATENESS(state));
	} else {
		// Such code is never freed.
		yield_frame(script, code_key(state, walk->function), address, 0);
		if (cached) {
			cached->tag = tag;
			*frame_in(cached) = (struct cached_frame){ walk->shape, address - walk->function };
		}
	}
	return leave_managed_frame();
}

GLOBAL int describe_dotnet(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct dotnet_walk *walk = DOTNET_WALK(script);

	if (walk->function != walk->found_function && find_managed_code(walk->function) != CODE_METHOD)
		return 0;
	script->description.code = walk->function;
	if (walk->method_start) {
		identify_method();
	} else {
		script->description.owner = walk->section;
		script->description.names[0] = walk->low;
	}
	script->needs_process = script->description.flags != DOTNET_DYNAMIC;
	script->description.flags |= script->yielded.flags;
	return 0;
}

RUNTIME(dotnet) = { .unwind = unwind_dotnet, .describe = describe_dotnet };
#endif
#endif
