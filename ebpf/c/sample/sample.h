// Builds one sample, whatever the event.
#pragma once
#include "programs/exec.h"
#include "programs/kernel_code.h"
#include "sample/cgroups.h"
#include "sample/cpu_limit.h"
#include "sample/losses.h"
#include "sample/skipped_ticks.h"
#include "sample/sleeps.h"
#include "sample/switches.h"
#include "sample/tasks.h"
#include "sample/thinning.h"
#include "sample/trace_context.h"
#include "sample/user_side.h"

// The tracing helpers are only open to GPL-compatible programs.
char program_license[] SECTION("license") = "Dual MIT/GPL";

// Where the registers are that the task had when it last left user space. `typed` is the task as the
// verifier knows it, or null for the current one.
INLINE void *user_registers(struct task_struct *task, struct task_struct *typed)
{
	return settings.has_task_pt_regs ? task_pt_regs(typed ?: current_task_btf())
					 : KERNEL(task->stack) + KERNEL_STACK_BYTES - KERNEL_REGISTERS_BYTES;
}

INLINE void explain_sleep(struct task_struct *task, struct task_struct *typed)
{
	u64 registers = (u64)user_registers(task, typed);

	// To the verifier a copy is a plain number.
	note_sleep_cause((u64)task, KERNEL(registers));
}

// Leaves the user registers in `saved`, if the task has any. Returns the sample's flags.
INLINE u32 enter_user_side(struct task_struct *task, struct task_struct *typed, struct saved_registers *saved)
{
	if (IN_USER_MODE(saved))
		return FLAG_USER_MODE | FLAG_HAS_PROGRAM;
	if (KERNEL(task->flags) & PF_KTHREAD)
		return FLAG_KERNEL_THREAD;

	struct mm_struct *mm = KERNEL(task->mm);

	// There is no program late in exit, nor while exec builds the new address space.
	if (!mm || !KERNEL(mm->start_code))
		return 0;
	read_kernel(saved, sizeof *saved, user_registers(task, typed));
	// At the end of exec the registers are still the old program's; the new one is known by its
	// empty heap.
	return IN_EXEC_CALL(saved) && KERNEL(mm->brk) == KERNEL(mm->start_brk) ? 0 : FLAG_HAS_PROGRAM;
}

// It names the process's service, and the process may be gone before /proc can be read.
INLINE void copy_environment(struct scratch *state, struct mm_struct *mm, struct recent_process *recent)
{
	if (state->list_count || recent->has_sent_environment)
		return;
	recent->has_sent_environment = 1;
	state->header.environment_start = KERNEL(mm->env_start);
	state->header.environment_end = KERNEL(mm->env_end);
	copy_range(state->header.environment_start, state->header.environment_end);
}

INLINE int load_user_registers(struct scratch *state)
{
	struct saved_registers *saved = &state->saved;

	// The workers that io_uring and vhost add to a process have no user stack.
	if (!saved->ip)
		return OUTCOME_WHOLE;
	if (!IN_USER_MODE(saved) || IS_32_BIT(saved))
		return OUTCOME_UNSUPPORTED_ABI;
	LOAD_REGISTERS(&state->regs, saved);
	return OUTCOME_CONTINUE;
}

// User space counts the samples that it makes of a level, of blocks and of tasks.
INLINE int is_counted_later(u32 event)
{
	return WITH_EVENTS && (event == settings.heap_event || event == settings.resident_event ||
			       event == settings.off_cpu_event || event == settings.await_event);
}

INLINE void lose_to_full_ring(struct sample_header *header, struct counters *counts, u64 task)
{
	if (is_counted_later(header->event))
		count_one(&counts->taken);
	count_one(&counts->ring_full);
	note_loss(task, LOSS_OF(header->event, LOSS_RING_FULL), header->value);
}

INLINE void send(struct scratch *state, struct counters *counts, u64 task, int is_urgent)
{
	struct sample_header *header = &state->header;
	u64 bytes = sample_bytes(header), limit = sizeof *header + sizeof state->frames;

	OPAQUE(bytes);
	if (bytes > limit)
		return;

	// The reader comes by on a timer, so little else than a filling ring is worth a wake-up.
	is_urgent |= ring_query(&ring, RING_BYTES_UNREAD) >= settings.wake_at_bytes;

	if (ring_output(&ring, header, bytes, is_urgent ? RING_FORCE_WAKEUP : RING_NO_WAKEUP))
		lose_to_full_ring(header, counts, task);
}

INLINE int is_ruled_out(struct sample_header *header, int has_process_key, u64 key_offset)
{
	return is_excluded(header->cgroup_key + key_offset) || (has_process_key && is_excluded(header->process_key + key_offset));
}

// Begins a sample of this task, unless it is out of sight or excluded.
INLINE struct recent_process *admit(struct scratch *state, struct counters *counts, struct task_struct *task, u32 event,
				    u64 value)
{
	struct task_struct *leader = KERNEL(task->group_leader);
	u32 pid = visible_id(leader);
	u64 was_named = is_target(pid);

	if (!pid || (settings.targets_only && !was_named) ||
	    (WITH_EVENTS && pid == settings.launcher_pid && event_settings(event)->kind != EVENT_TICK))
		return 0;

	struct sample_header *header = &state->header;

	*header = (struct sample_header){
		.kind = RECORD_SAMPLE,
		// What precedes a sample is matched by this, and one program may interrupt another's.
		.cpu = current_cpu() * MAX_NESTING + scratch_level(),
		.pid = pid,
		.tid = task == leader ? pid : 0,
		.time = monotonic_time(),
		.generation = { KERNEL(leader->start_time), KERNEL(task->self_exec_id) },
		.outcome = OUTCOME_WHOLE,
		.flags = was_named * FLAG_TARGET,
		.event = event,
		.value = value,
	};

	struct recent_process *recent = identify(state, leader);

	if ((!was_named && (header->time - header->generation.start_time < settings.min_process_age ||
			    is_ruled_out(header, !!recent, 0))) ||
	    (WITH_EVENTS && is_ruled_out(header, !!recent, (event + 1) * EVENT_KEY_STEP))) {
		count_one(&counts->excluded);
		return 0;
	}
	if (!recent) {
		count_one(&counts->taken);
		count_one(&counts->ring_full);
		note_loss((u64)task, LOSS_OF(event, LOSS_RING_FULL), value);
	}
	return recent;
}

// In `origin`: the context starts with the registers. Any other value is an `enum block_state`.
#define HAS_REGISTERS 0x100

// Returns the count of frames.
INLINE u64 add_kernel_stack(void *context, struct scratch *state, u32 event, u32 origin)
{
#ifdef TARGET_ARM64
	// At a function's first instruction only the link register has its caller.
	if (WITH_EVENTS && origin == HAS_REGISTERS && event_settings(event)->kind == EVENT_KERNEL_PROBE) {
		long bytes = get_stack(context, state->frames + 1, (MAX_KERNEL_FRAMES - 1) * sizeof(u64), 0);

		state->frames[0] = state->frames[1];
		state->frames[1] = state->saved.x[REG_LINK];
		return bytes > 0 ? (u64)bytes / sizeof(u64) + 1 : 0;
	}
#endif
	long bytes = get_stack(context, state->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);

	return bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
}

// How far `begin_sample` has got.
enum progress { NOT_RUNNING, HAS_COLLIDED, NOT_ADMITTED, NOTHING_TO_SEND, READY_TO_SEND, LACKS_USER_SIDE };

// Fills in all but the user side.
INLINE enum progress build_sample(void *context, u32 event, u64 value, u32 origin, u64 detail)
{
	struct task_struct *task = current_task();
	struct scratch *state = this_cpu();
	struct counters *counts = array_entry(&counters, 0);
	struct recent_process *recent = state && counts ? admit(state, counts, task, event, value) : 0;

	if (!recent)
		return NOT_ADMITTED;

	struct sample_header *header = &state->header;
	struct saved_registers *saved = &state->saved;

	if (WITH_EVENTS && !thin(event))
		return NOTHING_TO_SEND;
	if (!is_counted_later(event))
		count_one(&counts->taken);
	header->detail = detail;
	if (origin == HAS_REGISTERS) {
#pragma unroll
		for (u32 word = 0; word < sizeof *saved / sizeof(u64); word++)
			((u64 *)saved)[word] = ((const volatile u64 *)context)[word];
	} else {
		SET_KERNEL_MODE(saved);
		header->block_state = origin;
	}
	// Those of a page would be the same for all.
	if (settings.kernel_stacks && !IN_USER_MODE(saved) && !(WITH_EVENTS && event == settings.resident_event))
		header->kernel_frames = add_kernel_stack(context, state, event, origin);
	header->tid = header->tid ?: visible_id(task);
	current_comm(header->thread_name, sizeof header->thread_name);
	header->flags |= enter_user_side(task, 0, saved);
	if (ring_query(&ring, RING_BYTES_UNREAD) > settings.lose_at_bytes) {
		lose_to_full_ring(header, counts, CURRENT_TASK);
		return NOTHING_TO_SEND;
	}
	state->is_urgent = 0;
	if (!settings.user_stacks || !(header->flags & FLAG_HAS_PROGRAM))
		return READY_TO_SEND;
	note_program(state, task, recent);

	int outcome = load_user_registers(state);

	header->outcome = outcome;
	return outcome == OUTCOME_CONTINUE ? LACKS_USER_SIDE : READY_TO_SEND;
}

INLINE u32 can_be_preempted(u32 event)
{
	u32 is_preemptible = WITH_EVENTS && event_settings(event)->kind >= EVENT_USER_PROBE;

	OPAQUE(is_preemptible);
	return is_preemptible;
}

static __attribute__((noinline)) enum progress begin_sample(void *context, u32 event, u64 value, u32 origin, u64 detail)
{
	if (WITH_EVENTS && event != settings.off_cpu_event && !running_switches())
		return NOT_RUNNING;
	if (settings.timed_period)
		begin_watch(event, (u64)KERNEL(((struct bpf_perf_event_data_kern *)context)->event));
	if (!claim_scratch(can_be_preempted(event))) {
		note_loss(CURRENT_TASK, LOSS_OF(event, LOSS_COLLISION), value);
		return HAS_COLLIDED;
	}
	if (settings.has_cpu_limit && !(value = begin_limited(event, value)))
		return NOTHING_TO_SEND;
	return build_sample(context, event, value, origin, detail);
}

INLINE void send_sample(u32 event)
{
	struct scratch *state = this_cpu();
	struct counters *counts = array_entry(&counters, 0);
	struct recent_process *recent = state ? recent_process(state->header.pid) : 0;

	if (!state || !counts || !recent)
		return;

	struct sample_header *header = &state->header;
	struct task_struct *task = current_task();

	if (header->outcome == OUTCOME_MISS || header->outcome == OUTCOME_COPY_BUDGET) {
		copy_environment(state, KERNEL(task->mm), recent);
		if (!in_mapping(state) && note_news())
			state->is_urgent = 1;
	}
	// Events can come fast enough to use up the budget for copies before the next drain.
	if (WITH_EVENTS && header->outcome == OUTCOME_MISS && event_settings(event)->kind > EVENT_OFF_CPU)
		state->is_urgent = 1;
	if (header->flags & FLAG_HAS_PROGRAM)
		add_span(state, task, recent);
	send(state, counts, CURRENT_TASK, state->is_urgent);
}

GLOBAL int finish_sample(u32 event, u32 progress)
{
	if (progress >= READY_TO_SEND)
		send_sample(event);
	if (progress != HAS_COLLIDED) {
		if (settings.has_cpu_limit)
			end_limited(event);
		release_scratch(can_be_preempted(event));
	}
	if (settings.timed_period)
		end_watch(event);
	return 0;
}

// The program calls the three parts itself, so that the walks have its whole depth of calls and its
// whole stack.
INLINE enum progress sample_with(void *context, u32 event, u64 value, u32 origin, u64 detail)
{
	enum progress progress = begin_sample(context, event, value, origin, detail);

	if (origin == BLOCK_SLEEPING && progress >= READY_TO_SEND)
		explain_sleep(current_task(), 0);
	if (progress == LACKS_USER_SIDE)
		walk_user_side();
	if (progress != NOT_RUNNING)
		finish_sample(event, progress);
	return progress;
}

// Returns 0, which keeps perf from writing a sample of its own.
INLINE int sample(void *context, u32 event, u64 value, u32 origin)
{
	sample_with(context, event, value, origin, 0);
	return 0;
}
