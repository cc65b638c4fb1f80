// The settings, the ring, and what one CPU keeps while it builds a sample.
#pragma once
#include "native/arch.h"
#include "base/window.h"

#ifdef USER_SPACE_SETTINGS
static const struct settings settings = USER_SPACE_SETTINGS;
#else
const volatile struct settings settings;
#endif

#ifndef WITH_EVENTS
#define WITH_EVENTS 0
#endif
#define SCRATCH_LEVELS (WITH_EVENTS ? MAX_NESTING : 1)

#define MAX_FRAMES (MAX_KERNEL_FRAMES + MAX_USER_FRAMES)

// A value of a per-CPU map may take 32 KiB, so whatever else is large has a map of its own.
struct scratch {
	struct saved_registers saved; // too large for the stack, of which all calls share 512 bytes
	struct registers regs;
	struct window stack;
	struct rule rule;
	struct mapping mapping; // of the frame before
	u32 list_position;
	u32 list_count;
	u64 list_salt;
	u64 main_stack_top;
	u32 is_forked;
	u32 is_urgent; // user space should come at once

	// Of script frames. Configurations are known by their positions in the table store.
	u32 config_set, config_count;
	u32 loaded_config, visiting_config;
	u64 loaded_key; // if a mapping has named the loaded configuration
	u64 leaf_stack_pointer;
	u32 probed_walker; // whose frames this sample has from probes
	u32 needs_stack_pointers, stack_pointer_count;
	u32 walk_flags; // of all the configurations in the set

	s64 copy_allowance;
	u64 copy_allowance_time;
	struct sample_header header;
	u64 frames[MAX_FRAMES + sizeof(struct registers) / sizeof(u64)];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct scratch, SCRATCH_LEVELS, 0);
} scratch SECTION(".maps");

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct counters, 1, 0);
} counters SECTION(".maps");

struct {
	MAP_NUMBER(type, MAP_RINGBUF);
	MAP_NUMBER(max_entries, 1 << 20);
} ring SECTION(".maps");

// A tick may come between another program's load and its store.
INLINE void count_one(u64 *counter)
{
	if (WITH_EVENTS)
		__sync_fetch_and_add(counter, 1);
	else
		++*counter;
}

// Programs interrupt each other, and each that does takes the next level of scratch space.
struct claims {
	u32 depth;
	// Two that are preempted in turn would not end in order, so only one such may run.
	u32 preemptible;
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct claims, 1, 0);
} claims SECTION(".maps");

INLINE u32 scratch_level(void)
{
	struct claims *own = WITH_EVENTS ? array_entry(&claims, 0) : 0;

	return own ? READ_ONCE(own->depth) - 1 : 0;
}

INLINE void release_scratch(u32 is_preemptible)
{
	struct claims *own = WITH_EVENTS ? array_entry(&claims, 0) : 0;

	if (own) {
		__sync_fetch_and_add(&own->depth, -1);
		__sync_fetch_and_add(&own->preemptible, -is_preemptible);
	}
}

// Returns 0, and counts that, if there is none to be had.
INLINE int claim_scratch(u32 is_preemptible)
{
	struct claims *own = WITH_EVENTS ? array_entry(&claims, 0) : 0;
	int is_free = 1;

	if (own && is_preemptible) {
		__sync_fetch_and_add(&own->preemptible, 1);
		if (!(is_free = READ_ONCE(own->preemptible) == 1))
			__sync_fetch_and_add(&own->preemptible, -1);
	}
	if (own && is_free) {
		__sync_fetch_and_add(&own->depth, 1);
		if (!(is_free = READ_ONCE(own->depth) <= MAX_NESTING))
			release_scratch(is_preemptible);
	}

	struct counters *counts = is_free ? 0 : array_entry(&counters, 0);

	if (counts)
		count_one(&counts->collisions);
	return is_free;
}

INLINE struct scratch *this_cpu(void)
{
	return array_entry(&scratch, scratch_level());
}

INLINE const volatile struct event_settings *event_settings(u64 index)
{
	OPAQUE(index);
	return &settings.events[index % MAX_EVENTS];
}

// Spreads every bit of the input over the result.
INLINE u64 mix(u64 value)
{
	value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
	value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
	return value ^ value >> 32;
}

INLINE int has_key(struct bucket *bucket, u64 key)
{
	for (int way = 0; bucket && way < DIRECTORY_WAYS; way++) {
		if (READ_ONCE(bucket->entry[way]) == key)
			return 1;
	}
	return 0;
}

// The slot after the last frame.
INLINE u64 *next_frame(struct scratch *state)
{
	u64 count = (u64)state->header.kernel_frames + state->header.user_frames;

	OPAQUE(count);
	return &state->frames[count < MAX_FRAMES ? count : MAX_FRAMES];
}

INLINE u64 sample_bytes(struct sample_header *header)
{
	int has_registers = header->outcome == OUTCOME_MISS || header->outcome == OUTCOME_COPY_BUDGET;

	return sizeof *header + ((u64)header->kernel_frames + header->user_frames) * sizeof(u64) +
	       (has_registers ? sizeof(struct registers) : 0);
}
