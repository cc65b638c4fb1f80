// The settings, the ring, and what one CPU keeps while it builds a sample.
#pragma once
#include "kernel.h"
#include "x86_64.h"

const volatile struct settings settings;

#define MAX_FRAMES (MAX_KERNEL_FRAMES + MAX_USER_FRAMES)
#define RECENT_PROCESSES 64

struct recent_process {
	u64 program;
	u64 cgroup_set;
	u64 cgroup_key;
	u64 time;
	u64 has_sent_environment;
	u64 executable_key;
	u64 lineage_key;
};

// A value of a per-CPU map may take 32 KiB, which this nearly does.
struct scratch {
	struct cgroup_path cgroup_path;
	struct recent_process recent[RECENT_PROCESSES];
	struct saved_registers saved; // too large for the stack, of which all calls share 512 bytes
	struct registers regs;
	struct rule rule;
	struct mapping mapping; // of the frame before
	u32 list_position;
	u32 list_count;
	s64 copy_allowance;
	u64 copy_allowance_time;
	struct sample_header header;
	u64 frames[MAX_FRAMES + sizeof(struct registers) / sizeof(u64)];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct scratch, 1, 0);
} scratch SECTION(".maps");

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct counters, 1, 0);
} counters SECTION(".maps");

struct {
	MAP_NUMBER(type, MAP_RINGBUF);
	MAP_NUMBER(max_entries, 1 << 20);
} ring SECTION(".maps");

INLINE struct scratch *this_cpu(void)
{
	return array_entry(&scratch, 0);
}

// Spreads every bit of the input over the result.
INLINE u64 mix(u64 value)
{
	value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
	value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
	return value ^ value >> 32;
}

// The slot after the last frame.
INLINE u64 *next_frame(struct scratch *state)
{
	u64 count = (u64)state->header.kernel_frames + state->header.user_frames;

	OPAQUE(count);
	return &state->frames[count < MAX_FRAMES ? count : MAX_FRAMES];
}
