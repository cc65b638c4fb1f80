// The sampled memory that is still in use. User space reads the table, so a full ring can lose
// the stack of an entry, but never its release.
#pragma once
#include "sample/sample.h"

#define EXIT_DEAD 0x10
// Beyond half, each such part of the table halves the rate, so the table never fills.
#define PARTS_OF_TABLE 64
// In the key of an entry that has made way for another at its address.
#define SET_ASIDE 2

struct {
	HASH_FIELDS(struct live_key, struct live_entry, 1);
} live SECTION(".maps");

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct live_board, 1, MAP_MMAPABLE);
} live_board SECTION(".maps");

INLINE void count_entries(s64 change)
{
	struct live_board *board = array_entry(&live_board, 0);

	if (board)
		__sync_fetch_and_add(&board->entries, change);
}

INLINE void forget(struct live_key *key)
{
	if (!map_delete(&live, key))
		count_entries(-1);
}

// Tells the heap of the current program from all others.
GLOBAL u64 current_program(void)
{
	struct task_struct *task = current_task(), *leader = KERNEL(task->group_leader);

	return mix(mix(KERNEL(leader->start_time) ^ (u64)leader) ^ KERNEL(task->self_exec_id)) | 1;
}

// The task may have been freed. Its memory then still says that it is dead, or has another start.
INLINE enum fate fate_of(struct live_entry *entry)
{
	struct task_struct *leader = (void *)entry->leader;
	struct signal_struct *process = KERNEL(leader->signal);

	if (KERNEL(leader->start_time) != entry->generation.start_time)
		return FATE_EXITED;
	if (KERNEL(leader->self_exec_id) != entry->generation.exec_count)
		return FATE_REPLACED;
	return KERNEL(leader->exit_state) & EXIT_DEAD || !KERNEL(process->live.counter) ? FATE_EXITED : FATE_RUNNING;
}

INLINE int is_killed_for_memory(struct task_struct *task)
{
	struct signal_struct *process = KERNEL(task->signal);

	return !!KERNEL(process->oom_mm);
}

// Frees the address in the table. An entry that outlasts its memory moves to another key.
GLOBAL int make_way(u64 address, u64 program)
{
	struct live_key key = { address, program };
	struct live_entry *entry = map_lookup(&live, &key);

	if (!entry)
		return 0;

	struct live_key aside = { address ^ mix(entry->time), SET_ASIDE };

	if (entry->state != LIVE_IN_USE && !map_update(&live, &aside, entry, ONLY_IF_NEW))
		count_entries(1);
	forget(&key);
	return 0;
}

// A page has the event `resident`, and a block `heap`. Call it after the sample, which user space relies on.
GLOBAL int remember(u64 address, u64 program, u64 time, u64 weight, u64 object)
{
	struct task_struct *task = current_task(), *leader = KERNEL(task->group_leader);
	struct live_key key = { address, program };
	struct live_entry entry = {
		.time = time,
		.weight = weight,
		.object = object,
		.leader = (u64)leader,
		.generation = { KERNEL(leader->start_time), KERNEL(task->self_exec_id) },
		.pid = visible_id(leader),
		.event = program ? settings.heap_event : settings.resident_event,
	};

	if (!map_update(&live, &key, &entry, ONLY_IF_NEW))
		count_entries(1);
	return 0;
}

// A rough `admit`, so that most of the processes that are not wanted use up none of the rate limit.
INLINE int may_be_admitted(u32 event)
{
	struct task_struct *leader = KERNEL(current_task()->group_leader);
	u32 pid = visible_id(leader);

	if (!is_watched(pid) || KERNEL(leader->flags) & PF_KTHREAD)
		return 0;

	u64 key = cgroup_key_of((u64)KERNEL(leader->cgroups));

	return (is_target(pid) || !is_excluded(key)) && !is_excluded(key + (event + 1) * EVENT_KEY_STEP);
}

// For bytes that have been chosen at the event's own rate. Returns what their sample is to stand for
// under the limits on CPU time, on the table and on the rate, or 0 to skip them.
GLOBAL u64 limit_bytes(u32 index, u64 bytes)
{
	struct limiter *limiter = array_entry(&limiters, index);
	struct slowdowns *slowdown = array_entry(&slowdowns, 0);
	struct live_board *board = array_entry(&live_board, 0);
	struct counters *counts = array_entry(&counters, 0);
	const volatile struct event_settings *event = event_settings(index);

	if (!limiter || !slowdown || !board || !counts || !running_switches())
		return 0;

	s64 excess = READ_ONCE(board->entries) - settings.live_entries / 2;

	if (index != settings.alloc_event && excess > 0)
		bytes = raise_to(bytes, event->unit << excess / (u64)(settings.live_entries / PARTS_OF_TABLE ?: 1));
	if (bytes && settings.has_cpu_limit && !(bytes = raise_to(bytes, event->unit * READ_ONCE(slowdown->of_others))))
		count_one(&counts->skipped_by_cpu_limit);
	if (bytes && !(bytes = limit_rate(limiter, event, bytes, monotonic_time())))
		count_one(&counts->skipped_by_rate_limit);
	// Last, since it costs the most.
	if (!bytes || !may_be_admitted(index))
		return 0;
	limiter->debt += event->cost_nanos;
	return bytes;
}

// Returns the time for its entries, or 0 if there are to be none.
INLINE u64 sample_level(void *context, u32 event, u64 weight, u32 origin)
{
	u64 time = monotonic_time();
	enum progress progress = sample_with(context, event, weight, origin, time);

	return progress == NOT_RUNNING || progress == NOT_ADMITTED ? 0 : time;
}
