// Keeps the value of what could not become a sample, so that a profile's total stays true.
#pragma once
#include "sample/cgroups.h"
#include "sample/tasks.h"

// Values only grow. User space remembers what it has seen, and deletes the entries that have come to rest.
struct {
	HASH_FIELDS(struct loss_key, struct loss, MAX_LOSSES);
} losses SECTION(".maps");

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct loss_board, 1, MAP_MMAPABLE);
} loss_board SECTION(".maps");

#define CURRENT_TASK 0
#define LOSS_OF(event, reason) ((event) * LOSS_REASONS + (reason))

GLOBAL int note_loss(u64 task_address, u64 kind, u64 value)
{
	struct task_struct *task = (void *)task_address ?: current_task(), *leader = KERNEL(task->group_leader);
	struct loss_board *board = array_entry(&loss_board, 0);
	struct loss_key key = {
		.generation = { KERNEL(leader->start_time), KERNEL(task->self_exec_id) },
		.pid = visible_id(leader),
		.event = kind / LOSS_REASONS,
		.reason = kind % LOSS_REASONS,
	};

	if (!board || !key.pid)
		return 0;

	u64 was_named = is_target(key.pid), now = monotonic_time(), cgroup_key = cgroup_key_of((u64)KERNEL(leader->cgroups));

	if (!was_named && (settings.targets_only || now - key.generation.start_time < settings.min_process_age ||
			   is_excluded(cgroup_key)))
		return 0;

	struct loss *loss = map_lookup(&losses, &key);

	if (!loss) {
		struct loss first = { .flags = was_named * FLAG_TARGET | (KERNEL(task->flags) & PF_KTHREAD ? FLAG_KERNEL_THREAD : FLAG_HAS_PROGRAM) };

		read_kernel(first.name, sizeof first.name, leader->comm);
		map_update(&losses, &key, &first, ONLY_IF_NEW);
		loss = map_lookup(&losses, &key);
	}
	if (loss) {
		loss->time = now;
		loss->cgroup_key = cgroup_key;
		__sync_fetch_and_add(&loss->value, value);
	} else {
		OPAQUE(kind);
		if (kind < MAX_EVENTS * LOSS_REASONS)
			__sync_fetch_and_add(&board->of_nobody[kind], value);
	}
	__sync_fetch_and_add(&board->changes, 1);
	return 0;
}
