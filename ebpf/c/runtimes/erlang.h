// Walks the stack of the Erlang process that a scheduler of the BEAM runs.
#pragma once
#include "abi/abi.h"

// Read from the first process of an executable. All are 0 before that.
struct erlang_offsets {
	// Of variables, from the sample's `program_start`.
	u32 code_ranges, active_code_index, atom_segments, normal_exit;
	u16 scheduler_thread;  // followed by the dummy process that runs match specifications
	u16 scheduler_process; // followed by the scheduler's type
	u16 process_stack;
	u16 process_heap_end; // preceded by the heap's start
	u16 module_functions;
	u16 has_binary_atoms; // from OTP 28
};

// What all releases have in the same place.
#define BEAM_MODULE_LITERALS 56
#define BEAM_MODULE_LINES 72
#define BEAM_LINES_HEAD_BYTES 24 // the files, the size of a location, and the locations
#define BEAM_FUNCTION_NAME 16	 // the module, the function and the arity
#define BEAM_FUNCTION_HEAD_BYTES 40
#define BEAM_ATOM_LENGTH 24
#define BEAM_ATOM_TEXT 32
#define BEAM_SHORT_BINARY_TEXT 16
#define BEAM_FILE_SHIFT 24 // a location has the index of its file above its line

// In a description's `names`: an atom's length lies above the address of its text.
#define BEAM_LENGTH_SHIFT 48
// In the `flags` of a result: the walk has begun at a guess, which the native walk has yet to confirm.
#define BEAM_STACK_IS_GUESSED 1
// On arm64 the flags are then a digest of that guess.
#define BEAM_DIGEST_BITS 16

#ifndef LAYOUT_ONLY
#include "scripts/contract.h"

#include "runtimes/erlang/functions.h"
#ifdef TARGET_ARM64
#include "runtimes/erlang/arm64/scheduler.h"
#else
#include "runtimes/erlang/scheduler.h"
#endif

// Any other word on the stack is a term, and has a tag in these bits.
#define BEAM_TAG_MASK 3
// On x86-64 a fragment that does not let the collector run is called with no care for those bits, and may push a few words.
#define BEAM_FRAGMENT_BYTES 32
// User space must see each return address here, to tell the stale ones from the true one.
#define BEAM_UNFOLDED_BYTES 256
#define BEAM_MAX_FRAME_BYTES (1026 * 8)
// Tracing leaves a few words between two frames that look like return addresses. More are no stack.
#define BEAM_MAX_STRAY_WORDS 16

GLOBAL int begin_erlang(u64 scheduler)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct erlang_offsets *layout = ERLANG(script);
	struct erlang_walk *walk = ERLANG_WALK(script);

	if (!layout->process_heap_end || !IS_THREAD_AT(user_word(scheduler + layout->scheduler_thread), state->header.thread_pointer))
		return 0;
	walk->process = user_word(scheduler + layout->scheduler_process);
	if (!walk->process)
		return 1;

	u64 program = state->header.program_start;
	u32 active = user_word(program + layout->active_code_index);

	read_user(&walk->modules, sizeof walk->modules, program + layout->code_ranges + (u64)active * BEAM_RANGES_BYTES);
	walk->normal_exit = user_word(program + layout->normal_exit);
	if (walk->process == user_word(scheduler + layout->scheduler_thread + sizeof(u64)))
		walk->process = find_matching_process(user_word(scheduler)) ?: walk->process;
	read_user(&walk->heap, sizeof walk->heap, walk->process + layout->process_heap_end - sizeof(u64));
	walk->first_slot = walk->slot = find_erlang_stack(script, state, scheduler);
	return 1;
}

// Direct recursion is folded, as in Erlang's own stack traces. With +JPperf, frames also have links.
INLINE int may_be_erlang_return(u64 word, u64 folded, u64 slot)
{
	return !(word & BEAM_TAG_MASK) && word != folded && word - slot > BEAM_MAX_FRAME_BYTES;
}

// Reads on to the end of the window. Returns the first word that may be a return address, or 0.
GLOBAL u64 next_erlang_return(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 slot = walk->slot, depth = slot - walk->first_slot, word;
	u64 folded = depth < BEAM_UNFOLDED_BYTES ? 0 : walk->last_return;

	walk->slot = 0;
	if (slot % sizeof word || read_through(&script->windows[0], &word, slot))
		return 0;
#ifndef TARGET_ARM64
	if (!walk->module && depth < BEAM_FRAGMENT_BYTES) {
		walk->slot = slot + sizeof word;
		return word;
	}
#endif
	for (u64 count = 0; count < WINDOW_BYTES / sizeof word; count++) {
		word = *(u64 *)masked((u8 *)script->windows[0].words, WINDOW_BYTES - sizeof word + 1, slot);
		walk->slot = slot + sizeof word;
		if (may_be_erlang_return(word, folded, slot))
			return word;
		slot = READ_ONCE(walk->slot);
		if (!(slot % WINDOW_BYTES))
			break;
	}
	return 0;
}

// The first frame is the code that runs, and has no key if that is in no module. The last is the process's exit,
// and has none either. Each has the address at which its slots begin.
GLOBAL int step_erlang(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return SCRIPT_UNREADABLE;

	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 address = walk->running, is_first = !script->count;

	if (!walk->process)
		return SCRIPT_WHOLE;
	if (!walk->slot)
		return SCRIPT_UNREADABLE;

#ifdef TARGET_ARM64
	u64 link = take_erlang_link(walk, is_first);
#else
	u64 link = 0;
#endif

	if (!is_first && !link && walk->slot == walk->heap.end)
		return walk->slot == walk->first_slot ? SCRIPT_WHOLE : SCRIPT_UNREADABLE;
	if (!is_first && !(address = link ?: next_erlang_return()))
		return SCRIPT_CONTINUE;
	script->stack_address = walk->slot;
	// While the collector moves the stack, its end is not known. Otherwise an earlier exit is a stale word.
	if (address == walk->normal_exit && !is_first && (walk->slot == walk->heap.end || !in_erlang_heap(walk, walk->slot))) {
		add_script_frame(script, 0, 0, 0);
		return SCRIPT_WHOLE;
	}
	if (yield_erlang_frame(script, state, is_first ? address : address - 1)) {
		walk->last_return = is_first ? 0 : address;
		walk->stray_words = 0;
	} else if (is_first) {
		add_script_frame(script, 0, 0, 0);
	}
	return ++walk->stray_words > BEAM_MAX_STRAY_WORDS ? SCRIPT_UNREADABLE : SCRIPT_CONTINUE;
}

RUNTIME(erlang) = { .begin = begin_erlang, .step = step_erlang, .unwind = unwind_erlang, .describe = describe_erlang };
#endif
