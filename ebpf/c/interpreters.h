// Finds the recipe for a process, and drives the step function of its language.
#pragma once
#include "python.h"
#include "ruby.h"

// User space computes the same key from the file's status.
INLINE u64 executable_key(struct mm_struct *mm)
{
	struct file *file = KERNEL(mm->exe_file);
	struct inode *inode = KERNEL(file->f_inode);

	return mix((u64)KERNEL(inode->i_size) << 32 ^ (u32)KERNEL(inode->i_ino)) | 1;
}

GLOBAL int load_recipe(u64 key)
{
	struct script_scratch *script = this_script();
	u32 position = find_record(KEY_RECIPE | key >> 1);
	struct slab *slab = position == NO_RECORD ? 0 : slab_of(position);

	return script && slab && !read_kernel(&script->recipe, sizeof script->recipe, word_at(slab, position)) &&
	       script->recipe.key == key;
}

GLOBAL int begin_script(u64 thread_pointer, u64 stack_pointer)
{
	struct script_scratch *script = this_script();

	for (int choice = 0; script && choice < THREAD_PATHS; choice++) {
		struct thread_path *path = &script->recipe.paths[choice];
		u64 thread = path->length ? thread_pointer : 0;

		for (int hop = 0; hop < MAX_HOPS && hop < path->length && thread; hop++)
			thread = user_word(thread + path->hop[hop]);
		if (thread && (script->recipe.language == LANGUAGE_PYTHON ? begin_python(thread, thread_pointer)
									  : begin_ruby(thread, stack_pointer)))
			return 1;
	}
	return 0;
}

// Sends the script frames of the sampled thread. Returns whether user space should come at once.
GLOBAL int walk_scripts(u64 stack_pointer)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct sample_header *header = &state->header;

	if (!load_recipe(header->lineage_key) && !load_recipe(header->executable_key)) {
		// It may be an interpreter, whose samples lack their script frames until there is a recipe.
		if (state->list_count || is_known(header->executable_key))
			return 0;
		make_known(header->executable_key);
		return 1;
	}
	header->layout_id = script->recipe.layout_id;
	header->script_outcome = SCRIPT_NO_THREAD;
	if (!begin_script(header->thread_pointer, stack_pointer))
		return 0;

	script->header = (struct script_header){ .kind = RECORD_SCRIPT_STACK, .cpu = header->cpu, .time = header->time };
	script->last_code = script->last_type = script->last_file = script->last_key = script->needs_reader = 0;

	int outcome = SCRIPT_CONTINUE, step = 0;

	if (script->recipe.language == LANGUAGE_PYTHON) {
		for (; step < MAX_SCRIPT_FRAMES && outcome == SCRIPT_CONTINUE; step++)
			outcome = python_step();
	} else {
		for (; step < MAX_SCRIPT_FRAMES && outcome == SCRIPT_CONTINUE; step++)
			outcome = ruby_step();
	}
	header->script_outcome = outcome == SCRIPT_CONTINUE ? SCRIPT_TOO_DEEP : outcome;

	if (!script->header.count)
		return 0;

	u64 bytes = sizeof script->header + (u64)script->header.count * sizeof(struct script_frame);

	OPAQUE(bytes);
	if (bytes > sizeof script->header + sizeof script->frames || ring_output(&ring, &script->header, bytes, RING_NO_WAKEUP))
		header->script_outcome = SCRIPT_UNREADABLE;
	return script->needs_reader;
}

// A process and its forks have one lineage: they share their executable and the start of their stack.
INLINE int add_script_stack(struct scratch *state, struct task_struct *task, u64 stack_pointer,
			    struct recent_process *recent)
{
	if (!recent->executable_key) {
		struct mm_struct *mm = KERNEL(task->mm);

		recent->executable_key = executable_key(mm);
		recent->lineage_key = mix(recent->executable_key ^ KERNEL(mm->start_stack)) | 1;
	}
	state->header.executable_key = recent->executable_key;
	state->header.lineage_key = recent->lineage_key;
	state->header.thread_pointer = KERNEL(task->thread.fsbase);
	return walk_scripts(stack_pointer);
}
