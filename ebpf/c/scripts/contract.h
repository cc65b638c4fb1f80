// What a runtime's walker gives to the driver, and what it may use.
//
// A runtime is one file in runtimes/, which the build finds by itself. The file declares its layout
// for user space, and ends with a RUNTIME that lists its hooks. docs/guides/add-a-language.md shows one.
#pragma once
#include "base/state.h"

// Each hook is a GLOBAL function, and may call others two deep. A hook that a runtime lacks is null.
struct runtime {
	// For WALK_OWN_STACK. Says whether `thread` is the runtime's state for the sampled thread, and
	// if so prepares for the first step.
	int (*begin)(u64 thread);
	// For WALK_OWN_STACK. Yields at most one frame, from the leaf outwards. Returns a script_outcome.
	int (*step)(void);
	// For WALK_FRAME_POINTERS. Yields the frame, if any, that the registers' frame pointer leads to.
	int (*visit)(void);
	// For a mapping whose stepper is this runtime. Yields the frame, if any, and moves the registers
	// to its caller. Returns an outcome.
	int (*unwind)(void);
	// Calls `examine` on all the memory that names the frame that was yielded last.
	int (*describe)(void);
};

#define RUNTIME(name) static const struct runtime name##_runtime __attribute__((unused))

#define FRAME_COPY_BYTES 128
#define OBJECT_COPY_BYTES 256
#define HASHED_BYTES 256
#define RUNTIME_STATE_WORDS 24
#define MEMO_BITS 6

// What has been worked out for other frames of this sample. The thread stands still, so it holds.
struct memo {
	u64 tag;
	u64 value;
};

// What `examine` does with memory.
enum examination { HASH_ENDS, HASH_ALL, DESCRIBE };

// All runtimes share it, one after another, so it does not grow with their number.
struct script_scratch {
	struct walk_config config;
	u64 own[RUNTIME_STATE_WORDS]; // zero when a walk begins; see RUNTIME_STATE
	u64 result;		      // the index in the sample's `scripts`
	u64 count;		      // of the frames that have not been sent yet
	u64 stack_address;	      // for the frames that are added next
	u64 stack_flags;	      // for the `flags` of the result
	u64 last_key;

	// The frame that a hook has yielded, unless its key is 0.
	struct script_frame yielded;
	u64 may_share; // forks that have the same code may have one key for it
	u64 memo_tag;  // unless 0, the key that the frame gets is remembered under this
	u64 lasting_tag; // the same for later samples; see `recall_key`

	u64 examination;
	u64 hash;
	u64 is_unshared; // the hash does not cover all that names the code
	u64 needs_process; // user space must read more than the description has, and soon
	u64 memo_salt;
	struct memo memos[1 << MEMO_BITS];
	struct window windows[2];
	// Each is padded for a word at any masked offset.
	u8 frame[FRAME_COPY_BYTES + 8];
	u8 object[OBJECT_COPY_BYTES + 8];
	u64 text[HASHED_BYTES / sizeof(u64) + 1];
	struct description_header description;
	u8 ranges[DESCRIPTION_BYTES + sizeof(struct range_header) + MAX_RANGE_BYTES];
};

struct script_stack {
	struct script_header header;
	struct script_frame frames[MAX_SCRIPT_FRAMES];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct script_scratch, SCRATCH_LEVELS, 0);
} script_scratch SECTION(".maps");

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct script_stack, SCRATCH_LEVELS, 0);
} script_stack SECTION(".maps");

INLINE struct script_scratch *this_script(void)
{
	return array_entry(&script_scratch, scratch_level());
}

#define FITTED(type, words) ((struct type *)(words) + 0 * sizeof(char[sizeof(struct type) <= sizeof(words) ? 1 : -1]))
// A runtime's own structs. One that is too large does not compile.
#define RUNTIME_LAYOUT(type, script) FITTED(type, (script)->config.layout)
#define RUNTIME_STATE(type, script) FITTED(type, (script)->own)

// ---- Reading the process ----

INLINE void *masked(u8 *bytes, u64 size, u64 offset)
{
	OPAQUE(offset);
	return bytes + (offset & (size - 1));
}

// A field of `frame` or of `object`.
#define COPIED(type, copy, offset) (*(type *)masked(copy, sizeof(copy) - 8, offset))

// Returns 0 on success.
INLINE long copy_up_to(void *to, u64 limit, u64 bytes, u64 address)
{
	OPAQUE(bytes);
	return bytes > limit ? -1 : read_user(to, bytes, address);
}

// A word of the native stack, or 0. In user space that stack is a copy, and all other memory is live.
#ifdef __bpf__
INLINE u64 read_stack_word(struct scratch *state, u64 address)
{
	u64 word;

	return read_through(&state->stack, &word, address) ? 0 : word;
}
#else
static u64 read_stack_word(struct scratch *state, u64 address);
#endif

// The same as a call, which the verifier checks once.
GLOBAL u64 stack_word(u64 address)
{
	struct scratch *state = this_cpu();

	return state ? read_stack_word(state, address) : 0;
}

// ---- Keys ----

INLINE u64 combine(u64 hash, u64 value)
{
	hash = (hash ^ value) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 29;
}

// `combine` takes a hash. Given two addresses it would see only their difference, which others share.
INLINE u64 hash_pair(u64 first, u64 second)
{
	return combine(combine(0, first), second);
}

// `identity` must tell the code from any successor at its address.
INLINE u64 code_key(struct scratch *state, u64 identity)
{
	return mix(identity ^ state->header.process_key) | 1;
}

INLINE u64 memo_tag(struct script_scratch *script, u64 subject)
{
	return hash_pair(script->memo_salt, subject) | 1;
}

INLINE struct memo *memo_for(struct script_scratch *script, u64 tag)
{
	u64 index = tag >> (64 - MEMO_BITS);

	OPAQUE(index);
	return &script->memos[index % (1 << MEMO_BITS)];
}

// ---- Frames ----

// Gives the driver a frame. If its key is new, the driver calls `describe` before the next step.
INLINE void yield_frame(struct script_scratch *script, u64 key, u32 position, u32 flags)
{
	script->yielded = (struct script_frame){ key, position, flags, script->stack_address };
}

INLINE struct script_frame *script_frame_at(u64 index)
{
	struct script_stack *stack = array_entry(&script_stack, scratch_level());

	OPAQUE(index);
	return stack ? &stack->frames[index % MAX_SCRIPT_FRAMES] : 0;
}

// Adds a frame that needs no description. A walk takes no more steps than there is room for frames.
INLINE void add_script_frame(struct script_scratch *script, u64 key, u32 position, u32 flags)
{
	struct script_frame *frame = script_frame_at(script->count++);

	if (frame)
		*frame = (struct script_frame){ key, position, flags, script->stack_address };
	script->last_key = key;
}
