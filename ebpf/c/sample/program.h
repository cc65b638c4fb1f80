// The keys under which a sample's program is known.
#pragma once
#include "sample/cgroups.h"
#include "scripts/configs.h"

// User space computes the same key from the file's status. Two files may have the same, so the
// configurations under it are only a suggestion, which each process has to bear out.
INLINE u64 executable_key(struct mm_struct *mm)
{
	struct file *file = KERNEL(mm->exe_file);
	struct inode *inode = KERNEL(file->f_inode);

	return mix((u64)KERNEL(inode->i_size) << 32 ^ (u32)KERNEL(inode->i_ino)) | 1;
}

// A process and its forks are one family: they share their service's key and the start of their stack.
INLINE void note_program(struct scratch *state, struct task_struct *task, struct recent_process *recent)
{
	if (!recent->executable_key) {
		struct mm_struct *mm = KERNEL(task->mm);
		struct task_struct *leader = KERNEL(task->group_leader);

		recent->executable_key = executable_key(mm);
		recent->stack_start = KERNEL(mm->start_stack);
		recent->program_start = KERNEL(mm->start_code) & ~(u64)(PROGRAM_ALIGNMENT - 1);
		recent->family_key = mix(service_key(recent->executable_key, recent->cgroup_key) ^ recent->stack_start) | 1;
		recent->is_forked = KERNEL(leader->flags) & PF_FORKNOEXEC;
	}
	state->header.executable_key = recent->executable_key;
	state->header.family_key = recent->family_key;
	state->header.thread_pointer = KERNEL(task->THREAD_POINTER_FIELD);
	state->header.program_start = recent->program_start;
	state->main_stack_top = recent->stack_start + sizeof(u64);
	state->is_forked = recent->is_forked;
}
