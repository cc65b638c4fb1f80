// Tells user space of the processes that it may read by itself.
#pragma once
#include "sample/sample.h"

// For an iterator that has sent a sample. Its reader drains the ring after so many.
INLINE void count_step(struct task_struct **context)
{
	u8 step = 0;

	seq_write(*(void **)context[0], &step, sizeof step);
}

// Sends a sample without a stack, which brings the process's cgroups and has passed its exclusions.
GLOBAL int announce(u64 address, u32 event, u32 flags, u64 detail)
{
	struct task_struct *leader = (void *)address;
	u32 is_preemptible = !flags;

	OPAQUE(is_preemptible);
	if (event == NO_EVENT || !claim_scratch(is_preemptible))
		return 0;

	struct scratch *state = this_cpu();
	struct counters *counts = array_entry(&counters, 0);

	if (state && counts && admit(state, counts, leader, event, 0)) {
		state->header.flags |= FLAG_HAS_PROGRAM | FLAG_ANNOUNCEMENT | flags;
		state->header.detail = detail;
		read_kernel_string(state->header.thread_name, sizeof state->header.thread_name, leader->comm);
		send(state, counts, address, !!flags);
	}
	release_scratch(is_preemptible);
	return 0;
}

SECTION("iter/task") int on_each_process(struct task_struct **context)
{
	struct task_struct *task = KERNEL(context[1]);

	if (task && KERNEL(task->group_leader) == task && KERNEL(task->mm) && is_watched(visible_id(task))) {
		announce((u64)task, settings.await_event, 0, 0);
		count_step(context);
	}
	return 0;
}
