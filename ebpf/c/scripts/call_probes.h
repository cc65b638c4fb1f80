// Keeps a stack for each thread from the probes that an interpreter has at the start and the end of its functions.
#pragma once
#include "programs/probed_processes.h"
#include "scripts/configs.h"
#include "scripts/naming.h"

#define MAX_PROBED_TEXT_BYTES HASHED_BYTES

// The texts belong to the function's code, so they last as long as the call.
struct probed_frame {
	u64 file, name;
	u64 stack_pointer; // at its probe, which tells one call of the eval loop from another
};

struct probed_stack {
	struct generation generation;
	u64 since; // its process's `calls_since`
	u32 depth;
	// Whether the first frame is known to be the thread's first.
	u32 has_root;
	struct probed_frame frames[MAX_PROBED_FRAMES];
};

// By the address of the task.
struct {
	HASH_FIELDS(u64, struct probed_stack, 1);
} probed_stacks SECTION(".maps");

// An empty stack. Its `generation.start_time` is when a thread last found no room.
struct {
	ARRAY_FIELDS(MAP_ARRAY, struct probed_stack, 1, 0);
} blank_stack SECTION(".maps");

struct {
	HASH_FIELDS(u64, struct probe_site, MAX_PROBE_SITES);
} probe_sites SECTION(".maps");

INLINE int is_own_stack(struct probed_stack *stack, struct task_struct *task, struct probed_process *process)
{
	return stack->since == process->calls_since && stack->generation.start_time == KERNEL(task->start_time) &&
	       stack->generation.exec_count == KERNEL(task->self_exec_id);
}

INLINE struct probed_stack *stack_for_probe(void)
{
	struct task_struct *task = current_task(), *leader = KERNEL(task->group_leader);
	struct probed_stack *stack = map_lookup(&probed_stacks, &task), *blank = array_entry(&blank_stack, 0);
	struct probed_process *process = probed_process_of(leader);

	if (!blank || !process || !process->calls_since)
		return 0;
	if (stack && is_own_stack(stack, task, process))
		return stack;
	if (!stack && (map_update(&probed_stacks, &task, blank, 0) || !(stack = map_lookup(&probed_stacks, &task)))) {
		blank->generation.start_time = monotonic_time();
		return 0;
	}

	u64 birth = KERNEL(task->start_time);
	// A forked child goes on in the middle of its parent's calls.
	int is_forked = task == leader && KERNEL(task->flags) & PF_FORKNOEXEC;

	stack->generation = (struct generation){ birth, KERNEL(task->self_exec_id) };
	stack->since = process->calls_since;
	stack->depth = 0;
	stack->has_root = birth > stack->since && birth > blank->generation.start_time && !is_forked;
	return stack;
}

INLINE u64 probe_argument(void *context, struct probe_argument *argument)
{
	u64 value;

	read_kernel(&value, sizeof value, context + argument->register_offset);
	return argument->is_in_memory ? user_word(value + argument->displacement) : value;
}

INLINE struct probed_frame *probed_frame_at(struct probed_stack *stack, u64 index)
{
	OPAQUE(index);
	return &stack->frames[index % MAX_PROBED_FRAMES];
}

INLINE void discard(struct probed_stack *stack)
{
	stack->depth = 0;
	stack->has_root = 0;
}

// A frame below the stack pointer has ended unseen, as when a coroutine library switches stacks.
INLINE void discard_if_stale(struct probed_stack *stack, u64 stack_pointer)
{
	if (stack->depth - 1 < MAX_PROBED_FRAMES && probed_frame_at(stack, stack->depth - 1)->stack_pointer < stack_pointer)
		discard(stack);
}

INLINE int on_call_probe(struct saved_registers *context, int is_entry)
{
	u64 key = user_word(context->ip + SITE_CODE_OFFSET) << 12 ^ (context->ip & 0xfff);
	struct probe_site *site = map_lookup(&probe_sites, &key);
	struct probed_stack *stack = site ? stack_for_probe() : 0;

	if (!stack)
		return 0;

	struct probed_frame frame = { probe_argument(context, &site->file), probe_argument(context, &site->name), context->sp };
	struct probed_frame *top = probed_frame_at(stack, stack->depth - !is_entry);

	if (is_entry) {
		discard_if_stale(stack, context->sp);
		if (stack->depth < MAX_PROBED_FRAMES)
			*probed_frame_at(stack, stack->depth) = frame;
		stack->depth++;
	} else if (stack->depth > MAX_PROBED_FRAMES || (stack->depth && top->file == frame.file && top->name == frame.name)) {
		stack->depth--;
	} else {
		discard(stack);
	}
	return 0;
}

SECTION("uprobe") int on_call_entry(struct saved_registers *context)
{
	return on_call_probe(context, 1);
}

SECTION("uprobe") int on_call_return(struct saved_registers *context)
{
	return on_call_probe(context, 0);
}

SECTION("uprobe") int on_nothing(void *context)
{
	return 0;
}

SECTION("raw_tracepoint/sched_process_exit") int on_thread_exit(u64 *arguments)
{
	u64 task = arguments[0];

	map_delete(&probed_stacks, &task);
	return 0;
}

GLOBAL int examine_probed_text(u64 text)
{
	struct script_scratch *script = this_script();
	long bytes = script ? read_user_string(script->text, MAX_PROBED_TEXT_BYTES, text) : 0;

	return bytes > 0 ? examine(text, bytes) : 0;
}

// Adds the frame that is next from the leaf.
GLOBAL int probed_step(u64 task)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();
	struct probed_stack *stack = map_lookup(&probed_stacks, &task);

	if (!script || !state || !stack)
		return SCRIPT_WHOLE;

	u64 *cursor = script->own;

	if (!(*cursor)--)
		return SCRIPT_WHOLE;

	struct probed_frame *frame = probed_frame_at(stack, *cursor);
	int is_entry = !*cursor || probed_frame_at(stack, *cursor - 1)->stack_pointer != frame->stack_pointer;

	script->hash = 0;
	examine_probed_text(frame->file);
	examine_probed_text(frame->name);

	u64 key = code_key(state, script->hash);

	if (begin_description(script, key)) {
		script->description.code = frame->name;
		script->description.owner = frame->file;
		script->description.is_from_probes = 1;
		examine_probed_text(frame->file);
		examine_probed_text(frame->name);
		send_description();
	}
	add_script_frame(script, key, 0, is_entry ? SCRIPT_ENTRY : 0);
	return SCRIPT_CONTINUE;
}

// Sends the stack that the probes have kept for this thread. If they keep one, it takes the place of the walk.
GLOBAL int walk_probed_stack(void)
{
	struct task_struct *task = current_task();
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();
	struct probed_stack *stack = map_lookup(&probed_stacks, &task);

	if (!script || !state || !stack)
		return 0;

	struct probed_process *process = map_lookup(&probed_processes, &state->header.pid);

	if (!process || !is_own_stack(stack, task, process))
		return 0;

	int outcome = stack->depth > MAX_PROBED_FRAMES ? SCRIPT_TOO_DEEP : stack->has_root ? SCRIPT_WHOLE : SCRIPT_NO_ROOT;

	if (!begin_script_frames(script, &state->header, PROBED_LAYOUT_ID))
		return 0;
	state->probed_walker = settings.probed_walker;
	script->own[0] = outcome == SCRIPT_TOO_DEEP ? 0 : stack->depth;
	for (int step = 0; step < MAX_PROBED_FRAMES && probed_step((u64)task) == SCRIPT_CONTINUE; step++)
		;
	return end_script_walk(outcome);
}
