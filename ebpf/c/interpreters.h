// Finds the recipe for a process.
#pragma once
#include "script_walk.h"
#include "tables.h"

#if WITH_EVENTS
#include "python_probes.h"
#else
#define walk_probed_stack() 0
#endif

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

// A process and its forks have one lineage: they share their executable and the start of their stack.
INLINE void note_program(struct scratch *state, struct task_struct *task, struct recent_process *recent)
{
	if (!recent->executable_key) {
		struct mm_struct *mm = KERNEL(task->mm);

		recent->executable_key = executable_key(mm);
		recent->lineage_key = mix(recent->executable_key ^ KERNEL(mm->start_stack)) | 1;
	}
	state->header.executable_key = recent->executable_key;
	state->header.lineage_key = recent->lineage_key;
	state->header.thread_pointer = KERNEL(task->THREAD_POINTER_FIELD);
}

// Returns whether user space should come at once.
INLINE int add_script_stack(struct scratch *state)
{
	struct sample_header *header = &state->header;

	if (settings.python_probes && walk_probed_stack())
		return 0;
	if (load_recipe(header->lineage_key) || load_recipe(header->executable_key))
		return walk_script(state->saved.sp);
	// It may be an interpreter, whose samples lack their script frames until there is a recipe.
	if (state->list_count || is_known(header->executable_key))
		return 0;
	make_known(header->executable_key);
	return 1;
}
