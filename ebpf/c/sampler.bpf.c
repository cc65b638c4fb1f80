// Builds one sample for each tick of the CPU clock.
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

INLINE int add_user_stack(struct scratch *state, struct task_struct *task, struct saved_registers *saved)
{
	if (!IN_USER_MODE(saved)) {
		struct mm_struct *mm = KERNEL(task->mm);

		// No user stack exists late in exit, nor while exec builds the new address space.
		if (!mm || !KERNEL(mm->start_code) || KERNEL(task->flags) & PF_KTHREAD)
			return OUTCOME_WHOLE;
		read_user_registers(task, saved);
		// Nor in the workers that io_uring and vhost add to a process. At the end of exec the
		// registers are still the old program's; the new one is known by its empty heap.
		if (!saved->ip || (IN_EXEC_CALL(saved) && KERNEL(mm->brk) == KERNEL(mm->start_brk)))
			return OUTCOME_WHOLE;
	}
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
	return copy_stack(state, top) ? OUTCOME_MISS : OUTCOME_COPY_BUDGET;
}

INLINE void send(struct scratch *state)
{
	struct sample_header *header = &state->header;
	struct counters *counts = array_entry(&counters, 0);
	u64 bytes = sizeof *header + ((u64)header->kernel_frames + header->user_frames) * sizeof(u64);
	u64 limit = sizeof *header + sizeof state->frames;

	if (header->outcome == OUTCOME_MISS || header->outcome == OUTCOME_COPY_BUDGET)
		bytes += sizeof(struct registers);
	OPAQUE(bytes);
	if (!counts || bytes > limit)
		return;
	counts->taken++;

	// The reader comes by on a timer, so only a filling ring is worth a wake-up.
	int is_filling = ring_query(&ring, RING_BYTES_UNREAD) >= settings.wake_at_bytes;

	if (ring_output(&ring, header, bytes, is_filling ? RING_FORCE_WAKEUP : RING_NO_WAKEUP))
		counts->ring_full++;
}

// The context of a perf event starts with the interrupted registers.
SECTION("perf_event") int on_tick(const volatile struct saved_registers *context)
{
	struct task_struct *task = current_task(), *leader = KERNEL(task->group_leader);
	u32 pid = visible_id(leader);
	struct scratch *state = this_cpu();

	if (!pid || !state || (settings.targets_only && !is_target(pid)))
		return 0;

	struct sample_header *header = &state->header;
	struct saved_registers saved;

#pragma unroll
	for (u32 word = 0; word < sizeof saved / sizeof(u64); word++)
		((u64 *)&saved)[word] = ((const volatile u64 *)context)[word];

	*header = (struct sample_header){
		.kind = RECORD_SAMPLE,
		.cpu = current_cpu(),
		.pid = pid,
		.tid = task == leader ? pid : visible_id(task),
		.time = monotonic_time(),
		.cgroup_id = current_cgroup_id(),
		.generation = { KERNEL(leader->start_time), KERNEL(task->self_exec_id) },
		.outcome = OUTCOME_WHOLE,
		.in_user_mode = IN_USER_MODE(&saved),
	};
	current_comm(header->thread_name, sizeof header->thread_name);

	if (settings.kernel_stacks && !IN_USER_MODE(&saved)) {
		long bytes = get_stack((void *)context, state->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);

		header->kernel_frames = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
	}
	if (settings.user_stacks)
		header->outcome = add_user_stack(state, task, &saved);
	send(state);
	// Keeps perf from writing a sample of its own.
	return 0;
}
