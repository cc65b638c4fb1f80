// What happens as a program starts, before its first instruction.
#pragma once
#include "sample/switches.h"
#include "sample/tasks.h"

#define MAX_VARIABLES 4096
#define VARIABLES_PER_READ 16
// The first letters of OTEL_SERVICE_NAME and of OTEL_RESOURCE_ATTRIBUTES.
#define LETTERS(a, b, c) (('O' | 'T' << 8 | 'E' << 16 | 'L' << 24) | (u64)('_' | a << 8 | b << 16 | c << 24) << 32)
#define SERVICE_NAME_LETTERS LETTERS('S', 'E', 'R')
#define RESOURCE_LETTERS LETTERS('R', 'E', 'S')
#define USUAL_VARIABLE_BYTES 256
#define MAX_VARIABLE_BYTES 16384
#define ENVIRONMENT_WINDOW_BYTES 2048

// One read of many variables is much cheaper than a read of each.
struct environment_window {
	u64 start;
	u64 end; // of the environment
	u8 text[ENVIRONMENT_WINDOW_BYTES + sizeof(u64)];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct environment_window, 1, 0);
} environment_window SECTION(".maps");

// Returns 0 if the variable is longer than `bytes`.
INLINE int send_variable(u64 address, u32 pid, const u32 bytes)
{
	struct process_header *header = ring_reserve(&ring, sizeof *header + bytes, 0);

	if (!header)
		return 1;
	*header = (struct process_header){ .kind = RECORD_VARIABLE, .pid = pid, .time = monotonic_time() };

	long length = read_user_string(header + 1, bytes, address);

	if (length > 0 && length < bytes)
		ring_submit(header, RING_NO_WAKEUP);
	else
		ring_discard(header, RING_NO_WAKEUP);
	return length < bytes;
}

GLOBAL int send_if_room(u64 address, u32 pid)
{
	if (ring_query(&ring, RING_BYTES_UNREAD) <= settings.copy_limit_bytes &&
	    !send_variable(address, pid, USUAL_VARIABLE_BYTES))
		send_variable(address, pid, MAX_VARIABLE_BYTES);
	return 0;
}

GLOBAL int is_of_service(u64 address)
{
	struct environment_window *window = array_entry(&environment_window, 0);

	if (!window)
		return 0;
	if (address - window->start >= ENVIRONMENT_WINDOW_BYTES) {
		// The program's name and a null word follow the last variable.
		u64 bytes = window->end - address;

		bytes = bytes < ENVIRONMENT_WINDOW_BYTES ? bytes : ENVIRONMENT_WINDOW_BYTES;
		read_user(window->text, bytes + sizeof(u64), address);
		window->start = address;
	}

	u64 offset = address - window->start;

	OPAQUE(offset);

	u64 letters = *(u64 *)(window->text + offset % ENVIRONMENT_WINDOW_BYTES);

	return letters == SERVICE_NAME_LETTERS || letters == RESOURCE_LETTERS;
}

// `slot` is in the list of the environment's addresses. Returns 0 at its end. The auxiliary vector
// follows the list, so there is always enough to read.
GLOBAL int send_those_of_service(u64 slot, u32 pid)
{
	u64 addresses[VARIABLES_PER_READ];

	if (read_user(addresses, sizeof addresses, slot))
		return 0;
	for (int index = 0; index < VARIABLES_PER_READ; index++) {
		if (!addresses[index])
			return 0;
		if (is_of_service(addresses[index]))
			send_if_room(addresses[index], pid);
	}
	return 1;
}

// A server writes its title over its environment at once, long before it is first sampled.
INLINE void send_service_variables(struct task_struct *task, u32 pid)
{
	struct environment_window *window = array_entry(&environment_window, 0);
	struct mm_struct *mm = KERNEL(task->mm);
	u64 stack = KERNEL(mm->start_stack), arguments;

	if (!window || read_user(&arguments, sizeof arguments, stack))
		return;
	window->start = 0;
	window->end = KERNEL(mm->env_end);

	// The count of arguments comes first, then their addresses and a null.
	u64 slot = stack + (arguments + 2) * sizeof(u64);

	for (int count = 0; count < MAX_VARIABLES && send_those_of_service(slot, pid); count += VARIABLES_PER_READ)
		slot += VARIABLES_PER_READ * sizeof(u64);
}

SECTION("raw_tracepoint/sched_process_exec") int on_exec(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0];
	u32 pid = visible_id(task);

	// Unless processes are named, there is no bit to set.
	if (array_entry(&targets, pid / 64)) {
		struct task_struct *parent = KERNEL(task->real_parent);

		if (visible_id(KERNEL(parent->group_leader)) == settings.launcher_pid)
			set_target(pid, 1);
	}
	if (!is_watched(pid))
		return 0;
	send_service_variables(task, pid);

	// Its first probe may be a moment away, with no tick before it to have the agent prepare.
	u64 record = RECORD_WAKE_UP;

	if (note_news() || settings.wake_on_exec || (ring_query(&ring, RING_BYTES_UNREAD) >= settings.wake_at_bytes))
		ring_output(&ring, &record, sizeof record, RING_FORCE_WAKEUP);
	return 0;
}
