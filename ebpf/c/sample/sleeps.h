// Finds what a thread sleeps for, from its system call and the files of that. It reads only the kernel's
// memory, so it also works from outside the thread.
#pragma once
#include "sample/tasks.h"

// With its numbers on x86-64 and on arm64, which lacks the old ones.
#ifdef TARGET_ARM64
#define CALL(name, x86_64, arm64) case arm64:
#define OLD_CALL(name, x86_64)
#else
#define CALL(name, x86_64, arm64) case x86_64:
#define OLD_CALL(name, x86_64) case x86_64:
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
	CALL(read, 0, 63) CALL(readv, 19, 65) CALL(pread, 17, 67) CALL(preadv, 295, 69)
	CALL(preadv2, 327, 286) CALL(recvfrom, 45, 207) CALL(recvmsg, 47, 212) CALL(recvmmsg, 299, 243)
		return cause_of_descriptor(task, FIRST_ARGUMENT(saved));
	CALL(write, 1, 64) CALL(writev, 20, 66) CALL(pwrite, 18, 68) CALL(pwritev, 296, 70)
	CALL(pwritev2, 328, 287) CALL(sendfile, 40, 71) CALL(splice, 275, 76) CALL(copy_file_range, 326, 285)
	{
		int cause = cause_of_descriptor(task, FIRST_ARGUMENT(saved));

		return cause == SLEEP_FOR_WORK ? SLEEP_OTHER : cause;
	}
	CALL(connect, 42, 203) CALL(sendto, 44, 206) CALL(sendmsg, 46, 211) CALL(sendmmsg, 307, 269)
		return SLEEP_SOCKET;
	OLD_CALL(poll, 7) CALL(ppoll, 271, 73)
		return (u32)SECOND_ARGUMENT(saved) ? cause_of_poll((u64)task, registers) : SLEEP_TIMER;
	OLD_CALL(select, 23) CALL(pselect6, 270, 72)
		return (u32)FIRST_ARGUMENT(saved) ? cause_of_poll((u64)task, registers) : SLEEP_TIMER;
	CALL(accept, 43, 202) CALL(accept4, 288, 242) OLD_CALL(epoll_wait, 232) CALL(epoll_pwait, 281, 22)
	CALL(epoll_pwait2, 441, 441) CALL(io_uring_enter, 426, 426) OLD_CALL(pause, 34) CALL(rt_sigsuspend, 130, 133)
	CALL(rt_sigtimedwait, 128, 137) CALL(msgrcv, 70, 188) CALL(mq_timedreceive, 243, 183)
		return SLEEP_FOR_WORK;
	CALL(nanosleep, 35, 101) CALL(clock_nanosleep, 230, 115)
		return SLEEP_TIMER;
	CALL(wait4, 61, 260) CALL(waitid, 247, 95) OLD_CALL(vfork, 58) CALL(clone, 56, 220)
	CALL(clone3, 435, 435)
		return SLEEP_CHILD;
	CALL(futex, 202, 98)
		*futex = FIRST_ARGUMENT(saved);
		// glibc joins a thread by waiting for its id to be cleared. Other shared futexes hold small numbers.
		return !(SECOND_ARGUMENT(saved) & FUTEX_IS_PRIVATE) && (u32)THIRD_ARGUMENT(saved) - 3 < MAX_PIDS ? SLEEP_CHILD : SLEEP_FUTEX;
	CALL(futex_waitv, 449, 449) CALL(futex_wait, 455, 455) CALL(flock, 73, 32) CALL(fcntl, 72, 25)
	CALL(semop, 65, 193) CALL(semtimedop, 220, 192)
		return SLEEP_LOCK;
	CALL(fsync, 74, 82) CALL(fdatasync, 75, 83) CALL(sync, 162, 81) CALL(syncfs, 306, 267)
	CALL(msync, 26, 227) CALL(sync_file_range, 277, 84) CALL(fallocate, 285, 47) CALL(io_getevents, 208, 4)
	OLD_CALL(open, 2) CALL(openat, 257, 56) CALL(newfstatat, 262, 79) CALL(statx, 332, 291)
	CALL(getdents64, 217, 61) OLD_CALL(unlink, 87) CALL(unlinkat, 263, 35) OLD_CALL(rename, 82)
	CALL(renameat, 264, 38) CALL(renameat2, 316, 276)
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
