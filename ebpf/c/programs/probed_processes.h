// The processes that have probes in their files, and what user space must hear of them at once.
#pragma once
#include "sample/tasks.h"

// By PID, and by the id of the thread that the probes hang on.
struct {
	HASH_FIELDS(u32, struct probed_process, 1);
} probed_processes SECTION(".maps");

INLINE struct probed_process *probed_process_of(struct task_struct *thread)
{
	u32 id = visible_id(thread);

	return map_lookup(&probed_processes, &id);
}

#if WITH_EVENTS
struct {
	MAP_NUMBER(type, MAP_RINGBUF);
	MAP_NUMBER(max_entries, PROBE_NEWS_BYTES);
} probe_news SECTION(".maps");

INLINE void tell(u32 pid, u32 kind)
{
	struct probe_news news = { pid, kind };

	ring_output(&probe_news, &news, sizeof news, RING_FORCE_WAKEUP);
}

// A copy of the parent's memory has its breakpoints, but no probe.
SECTION("raw_tracepoint/sched_process_fork") int on_probed_fork(u64 *arguments)
{
	struct task_struct *parent = (void *)arguments[0], *child = (void *)arguments[1];

	if (KERNEL(child->mm) != KERNEL(parent->mm) && probed_process_of(KERNEL(parent->group_leader)))
		tell(visible_id(child), NEWS_BORN);
	return 0;
}

SECTION("raw_tracepoint/cgroup_attach_task") int on_probed_move(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[2];
	struct probed_process *process = probed_process_of(KERNEL(task->group_leader));

	if (process)
		tell(process->pid, NEWS_MOVED);
	return 0;
}

SECTION("raw_tracepoint/sched_process_exit") int on_probed_exit(u64 *arguments)
{
	struct probed_process *process = probed_process_of((void *)arguments[0]);

	if (process)
		tell(process->pid, NEWS_THREAD_ENDED);
	return 0;
}
#endif
