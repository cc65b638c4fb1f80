// Which tasks the agent sees, under which numbers, and which of them are targets.
#pragma once
#include "base/state.h"

#define MAX_NAMESPACE_DEPTH 32

// Learnt from the first task that is inside the agent's PID namespace.
static struct pid_namespace *own_namespace;
static u32 own_level;

INLINE struct upid *number_at(struct pid *pid, u32 level)
{
	return &pid->numbers[0] + level;
}

GLOBAL int learn_namespace(u64 pid_address)
{
	struct pid *pid = (void *)pid_address;
	u32 depth = KERNEL(pid->level);

	for (u32 level = 0; level <= MAX_NAMESPACE_DEPTH && level <= depth; level++) {
		struct pid_namespace *namespace = KERNEL(number_at(pid, level)->ns);

		if (KERNEL(namespace->ns.inum) == settings.pid_namespace) {
			*(volatile u32 *)&own_level = level;
			*(struct pid_namespace *volatile *)&own_namespace = namespace;
			return 1;
		}
	}
	return 0;
}

// The task's number in the agent's PID namespace; 0 for a task outside it, and for the idle task.
INLINE u32 visible_id(struct task_struct *task)
{
	struct pid *pid = KERNEL(task->thread_pid);

	if (!READ_ONCE(own_namespace) && !learn_namespace((u64)pid))
		return 0;

	u32 level = READ_ONCE(own_level);
	struct upid *number = number_at(pid, level);

	// Every task has a number in the first namespace.
	if (level && (KERNEL(pid->level) < level || KERNEL(number->ns) != own_namespace))
		return 0;
	return KERNEL(number->nr);
}

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct bucket, EXCLUSION_BUCKETS, MAP_MMAPABLE);
} exclusions SECTION(".maps");

GLOBAL int is_excluded(u64 key)
{
	return has_key(array_entry(&exclusions, (key >> 32) % EXCLUSION_BUCKETS), key);
}

// A bit for each PID. The loader shrinks it to nothing when no process is named.
struct {
	ARRAY_FIELDS(MAP_ARRAY, u64, MAX_PIDS / 64, MAP_MMAPABLE);
} targets SECTION(".maps");

INLINE u64 is_target(u32 pid)
{
	u64 *word = array_entry(&targets, pid / 64);

	return word ? (*word >> pid % 64) & 1 : 0;
}

// Whether events other than ticks are wanted of a process. The agent's own would feed back.
INLINE int is_watched(u32 pid)
{
	return pid && pid != settings.launcher_pid && (!settings.targets_only || is_target(pid));
}

INLINE void set_target(u32 pid, u64 wanted)
{
	u64 *word = array_entry(&targets, pid / 64);

	// Linux 5.10 has no atomic "or". Adding is as good: only this process's birth writes this bit.
	if (word)
		__sync_fetch_and_add(word, (wanted - is_target(pid)) << pid % 64);
}

// A new process is a target if its parent is, whatever the last owner of its PID was.
SECTION("raw_tracepoint/sched_process_fork") int on_fork(u64 *arguments)
{
	struct task_struct *parent = (void *)arguments[0], *child = (void *)arguments[1];

	if (KERNEL(child->group_leader) != child)
		return 0;

	u32 pid = visible_id(child);

	if (pid)
		set_target(pid, is_target(visible_id(KERNEL(parent->group_leader))));
	return 0;
}
