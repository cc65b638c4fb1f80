// Time off a CPU. Leaving one only notes the time. A thread that is back knows how long it was
// away, so it can decide whether that is worth a sample, and its stacks are as it left them.
#pragma once
#include "programs/announcements.h"

#define TASK_DEAD 0x80

struct block {
	u64 since;     // 0 while the thread is on a CPU
	u64 run_delay; // the scheduler's total of its waits for a CPU, at that time
	u64 woken_throttled_at;
	// The queue that it waits in, and how long that had been throttled in all when the wait began.
	struct cfs_rq *queue;
	u64 throttled_before;
	u32 state;
	u32 was_woken; // as of the last visit
	struct strata strata;
};

// By the address of the task.
struct {
	HASH_FIELDS(u64, struct block, 1);
} blocks SECTION(".maps");

INLINE u32 task_state(struct task_struct *task)
{
	struct task_struct___before_5_14 *older = (void *)task;

	return HAS_FIELD(task->__state) ? KERNEL(task->__state) : KERNEL(older->state);
}

INLINE u64 run_delay(struct task_struct *task)
{
	return HAS_FIELD(task->sched_info.run_delay) ? KERNEL(task->sched_info.run_delay) : 0;
}

INLINE int is_on_cpu(struct task_struct *task)
{
	// Only its low byte is read, whatever its size.
	return HAS_FIELD(task->on_cpu) && KERNEL(task->on_cpu);
}

// Later kernels throttle each task, earlier ones the queue of its cgroup. Null for the later ones.
INLINE struct cfs_rq *throttling_queue(struct task_struct *task)
{
	if (HAS_FIELD(task->throttled) || !HAS_FIELD(task->se.cfs_rq) || !HAS_FIELD(((struct cfs_rq *)0)->throttle_count))
		return 0;
	return KERNEL(task->se.cfs_rq);
}

INLINE int is_throttled(struct task_struct *task)
{
	struct cfs_rq *queue = throttling_queue(task);

	if (HAS_FIELD(task->throttled))
		return KERNEL(task->throttled);
	return HAS_FIELD(queue->throttle_count) && queue && KERNEL(queue->throttle_count) > 0;
}

// The sum of the throttlings that have ended.
INLINE u64 throttled_time(struct cfs_rq *queue)
{
	struct cfs_rq___before_5_19 *older = (void *)queue;

	if (HAS_FIELD(queue->throttled_clock_pelt_time))
		return queue ? KERNEL(queue->throttled_clock_pelt_time) : 0;
	return HAS_FIELD(older->throttled_clock_task_time) && queue ? KERNEL(older->throttled_clock_task_time) : 0;
}

// A queue is throttled with all the threads that wait in it, and none of them is told.
INLINE u32 state_of_wait(struct block *block, u64 nanos)
{
	u64 throttled = throttled_time(block->queue) - block->throttled_before;

	return block->woken_throttled_at || throttled > nanos / 2 ? BLOCK_THROTTLED : BLOCK_WAITING;
}

// Not inlined, since its stack would count against that of the walk.
GLOBAL int add_block(u64 address, u64 start)
{
	struct task_struct *task = (void *)address;
	u64 birth = KERNEL(task->start_time);
	struct block first = { .since = start && birth > start ? birth : start, .run_delay = -1 };

	first.state = birth > start ? BLOCK_WAITING : BLOCK_SLEEPING;
	return !map_update(&blocks, &task, &first, 0);
}

// The thread's record. A thread that has none has been off a CPU since the start, or since its birth.
INLINE struct block *block_of(struct task_struct *task, struct switches *switches)
{
	struct block *block = map_lookup(&blocks, &task);

	if (block || !is_watched(visible_id(KERNEL(task->group_leader))))
		return block;
	if (add_block((u64)task, switches->blocks_since))
		return map_lookup(&blocks, &task);

	struct counters *counts = array_entry(&counters, 0);

	switches->blocks_since = 0;
	if (counts)
		count_one(&counts->untracked_blocks);
	return 0;
}

SECTION("raw_tracepoint/sched_switch") int on_switch_out(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[1];
	struct switches *switches = array_entry(&switch_board, 0);
	struct block *block = switches ? block_of(task, switches) : 0;

	if (!block)
		return 0;

	u32 state = task_state(task);

	if (state & TASK_DEAD) {
		map_delete(&blocks, &task);
		return 0;
	}
	block->since = monotonic_time();
	block->woken_throttled_at = block->was_woken = 0;
	if (state && !(u8)arguments[0]) {
		block->state = BLOCK_SLEEPING;
		block->run_delay = run_delay(task);
		block->queue = 0;
		block->throttled_before = 0;
	} else {
		block->state = is_throttled(task) ? BLOCK_THROTTLED : BLOCK_WAITING;
		block->queue = throttling_queue(task);
		block->throttled_before = throttled_time(block->queue);
	}
	return 0;
}

// Only for kernels that throttle whole queues. On the others a thread runs, and is then throttled.
INLINE int note_wake_up(struct task_struct *task)
{
	struct cfs_rq *queue = throttling_queue(task);
	u64 before = throttled_time(queue), is_held = is_throttled(task);
	// Most queues are never throttled.
	struct switches *switches = before || is_held ? array_entry(&switch_board, 0) : 0;
	struct block *block = switches ? block_of(task, switches) : 0;

	if (!block)
		return 0;
	block->woken_throttled_at = is_held ? monotonic_time() : 0;
	block->queue = queue;
	block->throttled_before = before;
	return 0;
}

SECTION("raw_tracepoint/sched_wakeup") int on_wake_up(u64 *arguments)
{
	return note_wake_up((void *)arguments[0]);
}

SECTION("raw_tracepoint/sched_wakeup_new") int on_first_wake_up(u64 *arguments)
{
	return note_wake_up((void *)arguments[0]);
}

// A block that is still going on is booked at the end of each interval, once it has lasted a unit.
INLINE int is_booked_at(struct block *block, u64 end)
{
	return block->since + event_settings(settings.off_cpu_event)->unit <= end;
}

INLINE u64 unbooked_since(struct block *block, struct switches *switches)
{
	u64 end = READ_ONCE(switches->booked_until);

	return is_booked_at(block, end) ? end : block->since;
}

INLINE int on_switch_in(void *context)
{
	struct task_struct *task = current_task();
	struct switches *switches = array_entry(&switch_board, 0);
	struct block *block = switches ? block_of(task, switches) : 0;

	if (!block || !block->since)
		return 0;

	u64 now = monotonic_time(), began = block->since, since = unbooked_since(block, switches), away = now - since, waited = 0;
	u32 event = settings.off_cpu_event;

	// Other CPUs' clocks may be a little ahead.
	block->since = 0;
	if ((s64)away <= 0)
		return 0;
	// A sleep ends with a wait for a CPU. The scheduler's total lacks it if the thread never left its queue.
	if (block->woken_throttled_at)
		waited = now > block->woken_throttled_at ? now - block->woken_throttled_at : 0;
	else if (block->state == BLOCK_SLEEPING && block->run_delay != -1)
		waited = run_delay(task) - block->run_delay;
	else if (block->state == BLOCK_WAITING)
		block->state = state_of_wait(block, now - began);
	waited = waited < away ? waited : away;

	struct counters *counts = array_entry(&counters, 0);
	u64 value = stratify(&block->strata, away - waited, event_settings(event)->unit);

	if (value)
		sample_with(context, event, value, block->state % HAS_REGISTERS, since);
	else if (counts)
		count_one(&counts->skipped_by_every);
	value = stratify(&block->strata, waited, event_settings(event)->unit);
	if (value)
		sample_with(context, event, value, state_of_wait(block, waited), now - waited);
	return 0;
}

// Its argument says whether the thread has been away at all.
SECTION("raw_tracepoint/sched_exit_tp") int on_schedule_exit(u64 *arguments)
{
	return (u8)arguments[0] ? on_switch_in(arguments) : 0;
}

SECTION("kprobe/finish_task_switch") int on_finish_switch(void *context)
{
	return on_switch_in(context);
}

// Runs for each thread as an interval ends. Another task's memory cannot be read from here, so the
// sample is a miss at its first frame, and user space fetches the stack.
SECTION("iter/task") int on_each_thread(struct task_struct **context)
{
	struct task_struct *typed = context[1], *task = KERNEL(context[1]);
	struct switches *switches = array_entry(&switch_board, 0);
	struct counters *counts = array_entry(&counters, 0);

	if (!typed || !switches || !counts || task_state(task) & TASK_DEAD)
		return 0;

	struct block *block = block_of(task, switches);
	u16 switch_count = KERNEL(task->nvcsw) + KERNEL(task->nivcsw);
	u64 end = switches->visiting_for, since = block ? READ_ONCE(block->since) : 0;

	if (!since || since >= end || !(switches->is_stopped || is_booked_at(block, end)) || is_on_cpu(task))
		return 0;

	u64 value = end - unbooked_since(block, switches);

	if (!claim_scratch(1)) {
		note_loss((u64)task, LOSS_OF(settings.off_cpu_event, LOSS_COLLISION), value);
		return 0;
	}

	struct scratch *state = this_cpu();
	struct recent_process *recent = state ? admit(state, counts, task, settings.off_cpu_event, value) : 0;

	if (recent) {
		struct sample_header *header = &state->header;
		long bytes = settings.kernel_stacks ? get_task_stack(typed, state->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0) : 0;
		int is_woken = block->state == BLOCK_SLEEPING && !task_state(task);

		// It is not known when it was woken, unless that was before the last visit.
		header->block_state = is_woken && (block->was_woken || block->run_delay == -1) ? BLOCK_WAITING : block->state;
		block->was_woken = is_woken;
		header->detail = since;
		header->switch_count = switch_count;
		header->kernel_frames = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
		header->tid = visible_id(task);
		read_kernel_string(header->thread_name, sizeof header->thread_name, task->comm);
		SET_KERNEL_MODE(&state->saved);
		header->flags |= FLAG_STILL_BLOCKED | enter_user_side(task, typed, &state->saved);
		if (header->block_state == BLOCK_SLEEPING)
			explain_sleep(task, typed);
		if (settings.user_stacks && header->flags & FLAG_HAS_PROGRAM &&
		    (header->outcome = load_user_registers(state)) == OUTCOME_CONTINUE) {
			*(struct registers *)next_frame(state) = state->regs;
			header->outcome = OUTCOME_MISS;
			note_program(state, task, recent);
		}
		send(state, counts, (u64)task, 0);
		count_step(context);
	}
	release_scratch(1);
	return 0;
}
