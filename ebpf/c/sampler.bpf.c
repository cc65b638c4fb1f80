// Builds one sample for each tick of the CPU clock.
#include "cgroups.h"
#include "interpreters.h"
#include "miss.h"
#include "tasks.h"
#include "walk.h"

// The tracing helpers are only open to GPL-compatible programs.
char program_license[] SECTION("license") = "Dual MIT/GPL";

// The registers that the task had when it last left user space.
INLINE void read_user_registers(struct task_struct *task, struct saved_registers *saved)
{
	void *address = settings.has_task_pt_regs
				? task_pt_regs(current_task_btf())
				: KERNEL(task->stack) + KERNEL_STACK_BYTES - sizeof *saved;

	read_kernel(saved, sizeof *saved, address);
}

// Leaves the user registers in `saved`, if the task has any. Returns the sample's flags.
INLINE u32 enter_user_side(struct task_struct *task, struct saved_registers *saved)
{
	if (IN_USER_MODE(saved))
		return FLAG_USER_MODE | FLAG_HAS_PROGRAM;
	if (KERNEL(task->flags) & PF_KTHREAD)
		return FLAG_KERNEL_THREAD;

	struct mm_struct *mm = KERNEL(task->mm);

	// There is no program late in exit, nor while exec builds the new address space.
	if (!mm || !KERNEL(mm->start_code))
		return 0;
	read_user_registers(task, saved);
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

INLINE int add_user_stack(struct scratch *state, struct task_struct *task, struct saved_registers *saved,
			  struct recent_process *recent)
{
	// The workers that io_uring and vhost add to a process have no user stack.
	if (!saved->ip)
		return OUTCOME_WHOLE;
	if (!IN_USER_MODE(saved) || IS_32_BIT(saved))
		return OUTCOME_UNSUPPORTED_ABI;
	LOAD_REGISTERS(&state->regs, saved);

	int outcome = walk_user_stack(state);

	if (outcome != OUTCOME_MISS)
		return outcome;

	// The C libraries put a thread's control block just above its stack. A child that a
	// thread forks is a leader on such a stack.
	u64 stack = state->regs.value[REG_STACK], top = KERNEL(task->thread.fsbase);
	struct mm_struct *mm = KERNEL(task->mm);
	u64 main_top = KERNEL(mm->start_stack) + sizeof(u64);

	if (main_top - stack < top - stack ||
	    (state->header.pid == state->header.tid && top - stack > MAX_COPY_BYTES))
		top = main_top;
	*(struct registers *)next_frame(state) = state->regs;
	outcome = copy_stack(state, top) ? OUTCOME_MISS : OUTCOME_COPY_BUDGET;
	copy_environment(state, mm, recent);
	return outcome;
}

INLINE void send(struct scratch *state, struct counters *counts, int is_urgent)
{
	struct sample_header *header = &state->header;
	u64 bytes = sizeof *header + ((u64)header->kernel_frames + header->user_frames) * sizeof(u64);
	u64 limit = sizeof *header + sizeof state->frames;

	if (header->outcome == OUTCOME_MISS || header->outcome == OUTCOME_COPY_BUDGET)
		bytes += sizeof(struct registers);
	OPAQUE(bytes);
	if (bytes > limit)
		return;

	// The reader comes by on a timer, so little else than a filling ring is worth a wake-up.
	is_urgent |= ring_query(&ring, RING_BYTES_UNREAD) >= settings.wake_at_bytes;

	if (ring_output(&ring, header, bytes, is_urgent ? RING_FORCE_WAKEUP : RING_NO_WAKEUP))
		counts->ring_full++;
}

// The context of a perf event starts with the interrupted registers.
SECTION("perf_event") int on_tick(const volatile struct saved_registers *context)
{
	struct task_struct *task = current_task(), *leader = KERNEL(task->group_leader);
	u32 pid = visible_id(leader);
	struct scratch *state = this_cpu();
	struct counters *counts = array_entry(&counters, 0);

	if (!pid || !state || !counts)
		return 0;

	u64 was_named = is_target(pid);

	if (settings.targets_only && !was_named)
		return 0;

	struct sample_header *header = &state->header;

	*header = (struct sample_header){
		.kind = RECORD_SAMPLE,
		.cpu = current_cpu(),
		.pid = pid,
		.time = monotonic_time(),
		.generation = { KERNEL(leader->start_time), KERNEL(task->self_exec_id) },
		.outcome = OUTCOME_WHOLE,
	};

	struct recent_process *recent = identify(state, leader);

	if (!was_named && (header->time - header->generation.start_time < settings.min_process_age ||
			   is_excluded(header->cgroup_key) || (recent && is_excluded(header->process_key)))) {
		counts->excluded++;
		return 0;
	}
	counts->taken++;
	if (!recent) {
		counts->ring_full++;
		return 0;
	}

	struct saved_registers *saved = &state->saved;

#pragma unroll
	for (u32 word = 0; word < sizeof *saved / sizeof(u64); word++)
		((u64 *)saved)[word] = ((const volatile u64 *)context)[word];

	if (settings.kernel_stacks && !IN_USER_MODE(saved)) {
		long bytes = get_stack((void *)context, state->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);

		header->kernel_frames = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
	}
	header->tid = task == leader ? pid : visible_id(task);
	current_comm(header->thread_name, sizeof header->thread_name);
	header->flags = enter_user_side(task, saved) | was_named * FLAG_TARGET;

	int is_urgent = 0;

	if (settings.user_stacks && header->flags & FLAG_HAS_PROGRAM) {
		header->outcome = add_user_stack(state, task, saved, recent);
		if (settings.script_stacks)
			is_urgent = add_script_stack(state, task, saved->sp, recent);
	}
	send(state, counts, is_urgent);
	// Keeps perf from writing a sample of its own.
	return 0;
}
