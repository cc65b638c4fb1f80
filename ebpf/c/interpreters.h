// Finds the recipe for a process.
#pragma once
#include "jit_steppers.h"
#include "script_walk.h"
#include "tables.h"

#if WITH_EVENTS
#include "python_probes.h"
#else
#define walk_probed_stack() 0
#endif

#ifdef TARGET_ARM64
#define SAVED_FRAME_POINTER(saved) ((saved)->x[REG_FRAME])
#else
#define SAVED_FRAME_POINTER(saved) ((saved)->bp)
#endif

// User space computes the same key from the file's status. Two files may have the same, so the recipe
// under it is only a suggestion, which each process has to bear out.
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

// Stands for an executable in one set of cgroups. No process can choose another's.
INLINE u64 service_key(u64 executable_key, u64 cgroup_key)
{
	return mix(executable_key ^ cgroup_key) | 1;
}

// A process and its forks have one lineage: they share that key and the start of their stack.
INLINE void note_program(struct scratch *state, struct task_struct *task, struct recent_process *recent)
{
	if (!recent->executable_key) {
		struct mm_struct *mm = KERNEL(task->mm);

		recent->executable_key = executable_key(mm);
		recent->lineage_key = mix(service_key(recent->executable_key, recent->cgroup_key) ^ KERNEL(mm->start_stack)) | 1;
	}
	state->header.executable_key = recent->executable_key;
	state->header.lineage_key = recent->lineage_key;
	state->header.thread_pointer = KERNEL(task->THREAD_POINTER_FIELD);
}

// Sets the sample's language. The frames of V8 are found during the native walk.
GLOBAL int choose_recipe(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct sample_header *header = &state->header;

	script->is_forked = 0;
	if (find_record(KEY_RECIPE | header->executable_key >> 1) == NO_RECORD ||
	    !(load_recipe(header->lineage_key) || load_recipe(service_key(header->executable_key, header->cgroup_key)) ||
	      load_recipe(header->executable_key)))
		return 0;

	struct task_struct *task = current_task(), *leader = KERNEL(task->group_leader);

	script->is_forked = script->recipe.language < LANGUAGE_JAVA && KERNEL(leader->flags) & PF_FORKNOEXEC;
	state->language = script->recipe.language;
	if (state->language == LANGUAGE_JAVASCRIPT)
		begin_v8(script, &state->header);
	return 0;
}

GLOBAL int send_jit_stack(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;
	state->header.layout_id = script->recipe.layout_id;
	send_script_stack(script, &state->header, SCRIPT_WHOLE);
	return script->needs_reader;
}

// Returns whether user space should come at once.
INLINE int add_script_stack(struct scratch *state)
{
	struct sample_header *header = &state->header;
	int has_missed = header->outcome == OUTCOME_MISS;

	if (has_missed && state->language == LANGUAGE_JAVASCRIPT)
		follow_v8_frames();
	// The rest of a JVM's stack is read with the help of the live process.
	if (state->language >= LANGUAGE_JAVA)
		return send_jit_stack() || (has_missed && state->language == LANGUAGE_JAVA);
	if (settings.python_probes && walk_probed_stack())
		return 0;
	if (state->language)
		return walk_script(state->saved.sp, SAVED_FRAME_POINTER(&state->saved));
	// It may be an interpreter, whose samples lack their script frames until there is a recipe.
	if (state->list_count || is_known(header->executable_key))
		return 0;
	make_known(header->executable_key);
	return 1;
}
