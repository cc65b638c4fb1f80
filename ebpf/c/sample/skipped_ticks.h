// Finds the ticks that the kernel skips without a word: those that fall due while its timer is late, as
// when the last tick is still being handled, and those that interrupt another eBPF program.
#pragma once
#include "sample/losses.h"

// What the kernel puts in an event's count of interrupts while it throttles the event.
#define THROTTLED_INTERRUPTS (~0ULL)
// The kernel runs a timer that is overdue a few times in a row, and then rests for as long as that took.
#define GAP_PER_HANDLING 8
// Any timer is late now and then. It is booked once that skips more than one tick in this many.
#define TOLERANCE 100
#define TOLERATED_BURST (8 * TOLERANCE)

struct clock_watch {
	struct perf_event *clock;
	u64 tick_event;
	u64 ticks;
	// The last tick.
	struct task_struct *task;
	u64 sleeps, preemptions;
	u64 time, took, was_throttled;
	// What the scheduler last said.
	u64 scheduler_time, stolen;
	u64 skipped_nanos; // in the gaps since then
	u64 lateness;
	// As another program last saw them.
	u64 seen_ticks, seen_due, seen_task, seen_sleeps;
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct clock_watch, 1, 0);
} clock_watch SECTION(".maps");

// The timer moves on without its program, as it also does on an idle CPU.
INLINE int note_hidden_tick(struct clock_watch *watch)
{
	struct task_struct *task = current_task();
	u64 ticks = READ_ONCE(watch->ticks), due = KERNEL(watch->clock->hw.hrtimer._softexpires), sleeps = KERNEL(task->nvcsw);
	int was_hidden = due != watch->seen_due && (due - watch->seen_due) % settings.timed_period == 0 &&
			 READ_ONCE(watch->ticks) == watch->seen_ticks && watch->seen_task == (u64)task &&
			 watch->seen_sleeps == sleeps;

	watch->seen_ticks = ticks;
	watch->seen_due = due;
	watch->seen_task = (u64)task;
	watch->seen_sleeps = sleeps;
	if (!was_hidden)
		return 0;
	watch->time += settings.timed_period;
	return note_loss(CURRENT_TASK, LOSS_OF(watch->tick_event, LOSS_COLLISION), 1);
}

// The time since the last tick beyond one period, unless the CPU may have been idle for it. A timer that
// has been late is early the next time, so the result may be negative.
INLINE s64 time_skipped(struct clock_watch *watch, struct task_struct *task)
{
	u64 now = monotonic_time(), gap = now - watch->time;
	u64 sleeps = KERNEL(task->nvcsw), preemptions = KERNEL(task->nivcsw);
	int was_busy = watch->task == task && watch->sleeps == sleeps && watch->preemptions == preemptions;

	// User space is told how long a throttling lasts, and counts that. The timer then starts anew.
	if (watch->was_throttled)
		gap = now - KERNEL(watch->clock->hw.hrtimer._softexpires) + settings.timed_period;
	if (!was_busy && watch->task && gap <= GAP_PER_HANDLING * watch->took)
		was_busy = KERNEL(watch->task->nvcsw) == watch->sleeps;
	watch->task = task;
	watch->sleeps = sleeps;
	watch->preemptions = preemptions;
	watch->time = now;
	return was_busy ? gap - settings.timed_period : 0;
}

// What a hypervisor has taken is not CPU time. The scheduler learns of it late, so gaps wait for its next word.
INLINE int note_late_ticks(struct clock_watch *watch)
{
	struct task_struct *task = current_task();
	u64 period = settings.timed_period, time = watch->ticks, stolen = 0;

	if (HAS_FIELD(task->se.cfs_rq)) {
		struct cfs_rq *fair = KERNEL(task->se.cfs_rq);
		struct rq *queue = KERNEL(fair->rq);

		time = KERNEL(queue->clock);
		stolen = time - KERNEL(queue->clock_task);
	}

	struct task_struct *last = watch->task;
	s64 nanos = watch->skipped_nanos, taken = stolen - watch->stolen, gap = time_skipped(watch, task);
	u64 skipped = 0;

	// A switch of tasks is such a word. It comes as an interrupt ends, so of this gap only the handling of
	// the last tick belongs to the task that has left.
	if (last != task && gap) {
		nanos += watch->took;
		gap -= watch->took;
	}
	watch->lateness -= watch->lateness > 0;
	if (time != watch->scheduler_time) {
		nanos -= taken > 0 ? taken : 0;
		skipped = nanos > 0 ? (u64)nanos / period : 0;
		nanos = nanos < -(s64)period ? -period : nanos - skipped * period;
		watch->scheduler_time = time;
		watch->stolen = stolen;
	}
	watch->skipped_nanos = nanos + gap;
	if (!skipped)
		return 0;
	watch->lateness += skipped * TOLERANCE;
	if (watch->lateness <= TOLERATED_BURST)
		return 0;
	if (watch->lateness > 2 * TOLERATED_BURST)
		watch->lateness = 2 * TOLERATED_BURST;
	return note_loss((u64)last, LOSS_OF(watch->tick_event, LOSS_THROTTLED), skipped);
}

// `clock` is the address of a tick's perf event.
GLOBAL int begin_watch(u32 event, u64 clock)
{
	struct clock_watch *watch = array_entry(&clock_watch, 0);

	if (!watch)
		return 0;
	if (event_settings(event)->kind != EVENT_TICK)
		return WITH_EVENTS && watch->clock ? note_hidden_tick(watch) : 0;
	watch->clock = (void *)clock;
	watch->tick_event = event;
	watch->ticks++;
	return note_late_ticks(watch);
}

GLOBAL int end_watch(u32 event)
{
	struct clock_watch *watch = array_entry(&clock_watch, 0);

	if (!watch || !watch->clock)
		return 0;
	if (event_settings(event)->kind != EVENT_TICK)
		return WITH_EVENTS ? note_hidden_tick(watch) : 0;
	watch->took = monotonic_time() - watch->time;
	watch->was_throttled = KERNEL(watch->clock->hw.interrupts) == THROTTLED_INTERRUPTS;
	return 0;
}
