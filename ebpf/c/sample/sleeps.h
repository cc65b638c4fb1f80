// Finds what a thread sleeps for, from its system call and the files of that. It reads only the kernel's
// memory, so it also works from outside the thread.
#pragma once
#include "sample/tasks.h"

// With its numbers on x86-64 and on arm64, which lacks the old ones.
#ifdef TARGET_ARM64
#define SYSCALL(name, x86_64, arm64) case arm64:
#define OLD_SYSCALL(name, x86_64)
#else
#define SYSCALL(name, x86_64, arm64) case x86_64:
#define OLD_SYSCALL(name, x86_64) case x86_64:
#endif

enum file_type { TYPE_PIPE = 1, TYPE_TERMINAL = 2, TYPE_FOLDER = 4, TYPE_DEVICE = 6, TYPE_FILE = 8, TYPE_SOCKET = 12 };

#define MODE_HAS_POSITION 8 // FMODE_PREAD
#define SOCKET_LISTENS 10
#define FUTEX_IS_PRIVATE 128
// A thread that polls more than these is an event loop.
#define MAX_POLLED_FILES 4
#define POLL_SEARCH_WORDS 384

GLOBAL int cause_of_file(u64 address)
{
	struct file *file = (void *)address;
	struct inode *inode = KERNEL(file->f_inode);

	switch (inode ? KERNEL(inode->i_mode) >> 12 : TYPE_PIPE) {
	case TYPE_SOCKET: {
		struct socket *socket = KERNEL(file->private_data);
		struct sock *state = KERNEL(socket->sk);

		return KERNEL(state->__sk_common.skc_state) == SOCKET_LISTENS ? SLEEP_FOR_WORK : SLEEP_SOCKET;
	}
	case TYPE_FOLDER:
	case TYPE_DEVICE:
	case TYPE_FILE:
		// Files that only bring events, such as those of eventfd, have no position. Some kernels call them regular.
		return KERNEL(file->f_mode) & MODE_HAS_POSITION ? SLEEP_DISK : SLEEP_FOR_WORK;
	case TYPE_PIPE:
		return SLEEP_OTHER;
	default:
		return SLEEP_FOR_WORK;
	}
}

INLINE int cause_of_descriptor(struct task_struct *task, u32 descriptor)
{
	struct files_struct *files = KERNEL(task->files);
	struct fdtable *table = KERNEL(files->fdt);
	struct file **all = KERNEL(table->fd);

	return descriptor < KERNEL(table->max_fds) ? cause_of_file((u64)KERNEL(all[descriptor])) : SLEEP_OTHER;
}

// poll and select keep their list of files on the kernel's stack. It points to the task, and its entries back to it.
GLOBAL u64 find_polled_files(u64 task, u64 top)
{
	for (u64 word = 1; word <= POLL_SEARCH_WORDS; word++) {
		u64 *place = (u64 *)top - word;
		struct poll_wqueues *list = (void *)place - FIELD_OFFSET(struct poll_wqueues, polling_task);

		if (KERNEL(*place) == task && KERNEL(list->inline_entries[0].wait.private) == list)
			return (u64)list;
	}
	return 0;
}

GLOBAL int cause_of_poll(u64 task, u64 top)
{
	struct poll_wqueues *list = (void *)find_polled_files(task, top);
	u32 count = list ? KERNEL(list->inline_index) : 0, causes = 0;

	if (count > MAX_POLLED_FILES)
		return SLEEP_FOR_WORK;
	for (u32 index = 0; index < MAX_POLLED_FILES && index < count; index++) {
		u64 entry_bytes = __builtin_preserve_type_info(*(struct poll_table_entry *)0, 1);
		struct poll_table_entry *entry = (void *)list->inline_entries + index * entry_bytes;

		causes |= 1 << (cause_of_file((u64)KERNEL(entry->filp)) & 7);
	}
	// A client polls its socket, often beside a file that can wake it.
	if (causes & 1 << SLEEP_SOCKET)
		return SLEEP_SOCKET;
	return causes & 1 << SLEEP_FOR_WORK ? SLEEP_FOR_WORK : SLEEP_OTHER;
}

// `registers` is where the kernel has those that are in `saved`.
INLINE int cause_of_call(struct task_struct *task, struct saved_registers *saved, u64 registers, u64 *futex)
{
	switch (SYSTEM_CALL(saved)) {
	SYSCALL(read, 0, 63) SYSCALL(readv, 19, 65) SYSCALL(pread, 17, 67) SYSCALL(preadv, 295, 69)
	SYSCALL(preadv2, 327, 286) SYSCALL(recvfrom, 45, 207) SYSCALL(recvmsg, 47, 212) SYSCALL(recvmmsg, 299, 243)
		return cause_of_descriptor(task, FIRST_ARGUMENT(saved));
	SYSCALL(write, 1, 64) SYSCALL(writev, 20, 66) SYSCALL(pwrite, 18, 68) SYSCALL(pwritev, 296, 70)
	SYSCALL(pwritev2, 328, 287) SYSCALL(sendfile, 40, 71) SYSCALL(splice, 275, 76) SYSCALL(copy_file_range, 326, 285)
	{
		int cause = cause_of_descriptor(task, FIRST_ARGUMENT(saved));

		return cause == SLEEP_FOR_WORK ? SLEEP_OTHER : cause;
	}
	SYSCALL(connect, 42, 203) SYSCALL(sendto, 44, 206) SYSCALL(sendmsg, 46, 211) SYSCALL(sendmmsg, 307, 269)
		return SLEEP_SOCKET;
	OLD_SYSCALL(poll, 7) SYSCALL(ppoll, 271, 73)
		return (u32)SECOND_ARGUMENT(saved) ? cause_of_poll((u64)task, registers) : SLEEP_TIMER;
	OLD_SYSCALL(select, 23) SYSCALL(pselect6, 270, 72)
		return (u32)FIRST_ARGUMENT(saved) ? cause_of_poll((u64)task, registers) : SLEEP_TIMER;
	SYSCALL(accept, 43, 202) SYSCALL(accept4, 288, 242) OLD_SYSCALL(epoll_wait, 232) SYSCALL(epoll_pwait, 281, 22)
	SYSCALL(epoll_pwait2, 441, 441) SYSCALL(io_uring_enter, 426, 426) OLD_SYSCALL(pause, 34) SYSCALL(rt_sigsuspend, 130, 133)
	SYSCALL(rt_sigtimedwait, 128, 137) SYSCALL(msgrcv, 70, 188) SYSCALL(mq_timedreceive, 243, 183)
		return SLEEP_FOR_WORK;
	SYSCALL(nanosleep, 35, 101) SYSCALL(clock_nanosleep, 230, 115)
		return SLEEP_TIMER;
	SYSCALL(wait4, 61, 260) SYSCALL(waitid, 247, 95) OLD_SYSCALL(vfork, 58) SYSCALL(clone, 56, 220)
	SYSCALL(clone3, 435, 435)
		return SLEEP_CHILD;
	SYSCALL(futex, 202, 98)
		*futex = FIRST_ARGUMENT(saved);
		// glibc joins a thread by waiting for its id to be cleared. Other shared futexes hold small numbers.
		return !(SECOND_ARGUMENT(saved) & FUTEX_IS_PRIVATE) && (u32)THIRD_ARGUMENT(saved) - 3 < MAX_PIDS ? SLEEP_CHILD : SLEEP_FUTEX;
	SYSCALL(futex_waitv, 449, 449) SYSCALL(futex_wait, 455, 455) SYSCALL(flock, 73, 32) SYSCALL(fcntl, 72, 25)
	SYSCALL(semop, 65, 193) SYSCALL(semtimedop, 220, 192)
		return SLEEP_LOCK;
	SYSCALL(fsync, 74, 82) SYSCALL(fdatasync, 75, 83) SYSCALL(sync, 162, 81) SYSCALL(syncfs, 306, 267)
	SYSCALL(msync, 26, 227) SYSCALL(sync_file_range, 277, 84) SYSCALL(fallocate, 285, 47) SYSCALL(io_getevents, 208, 4)
	OLD_SYSCALL(open, 2) SYSCALL(openat, 257, 56) SYSCALL(newfstatat, 262, 79) SYSCALL(statx, 332, 291)
	SYSCALL(getdents64, 217, 61) OLD_SYSCALL(unlink, 87) SYSCALL(unlinkat, 263, 35) OLD_SYSCALL(rename, 82)
	SYSCALL(renameat, 264, 38) SYSCALL(renameat2, 316, 276)
		return SLEEP_DISK;
	default:
		return SLEEP_OTHER;
	}
}

// For the sample in the making.
GLOBAL int note_sleep_cause(u64 address, u64 registers)
{
	struct task_struct *task = (void *)address;
	struct scratch *state = this_cpu();

	if (!state)
		return 0;

	struct sample_header *header = &state->header;
	int cause = SLEEP_OTHER;

	// The kernel's own threads, and the workers of io_uring, make no calls.
	if (header->flags & FLAG_KERNEL_THREAD || (header->flags & FLAG_HAS_PROGRAM && !state->saved.ip))
		cause = KERNEL_BIT(task, in_iowait) ? SLEEP_DISK : SLEEP_FOR_WORK;
	else if (header->flags & FLAG_HAS_PROGRAM && !IS_32_BIT(&state->saved) && IN_SYSTEM_CALL(registers))
		cause = cause_of_call(task, &state->saved, registers, &header->futex);
	header->sleep_cause = cause != SLEEP_FOR_WORK && KERNEL_BIT(task, in_iowait) ? SLEEP_DISK : cause;
	return 0;
}
