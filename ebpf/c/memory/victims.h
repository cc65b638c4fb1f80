// Tells user space of the processes that the kernel kills for memory.
#pragma once
#include "sample/tasks.h"

#define SIGKILL 9
#define SENT_BY_KERNEL 1

// Older kernels name a victim only by its number in the first PID namespace. They signal it just before.
struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, u64, 1, 0);
} last_killed SECTION(".maps");

SECTION("raw_tracepoint/signal_generate") int on_signal(u64 *arguments)
{
	u64 *last = (int)arguments[0] == SIGKILL && arguments[1] == SENT_BY_KERNEL ? array_entry(&last_killed, 0) : 0;

	if (last)
		*last = arguments[2];
	return 0;
}

// A process that is exiting by itself can be marked too, but gets no signal.
SECTION("raw_tracepoint/mark_victim") int on_victim(u64 *arguments)
{
	u64 *last = array_entry(&last_killed, 0), named = arguments[0];
	struct task_struct *victim = last ? (void *)*last : 0;

	if (!victim || (named != (u64)victim && named != KERNEL(victim->pid)))
		return 0;

	struct process_header kill = { RECORD_OOM_KILL, visible_id(KERNEL(victim->group_leader)), monotonic_time() };

	if (is_watched(kill.pid))
		ring_output(&ring, &kill, sizeof kill, RING_FORCE_WAKEUP);
	return 0;
}
