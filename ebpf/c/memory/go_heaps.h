// Go's runtime keeps a heap profile of its own, which user space reads. These programs tell it
// whose heaps may be read, and save the profile of a process that is ending.
#pragma once
#include "memory/live.h"
#include "memory/victims.h"
#include "programs/announcements.h"

#define HEAP_BUCKET 1
enum { BUCKET_NEXT_OF_ALL = 1, BUCKET_KIND = 2, BUCKET_DEPTH = 5 };

// The newest are copied. Interrupts are off meanwhile.
#define BUCKETS_AT_ONCE 64
#define MAX_COPIED_BUCKETS 4096

// By PID. Written by user space.
struct {
	HASH_FIELDS(u32, struct go_heap, 1);
} go_heaps SECTION(".maps");

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct bucket_record, 1, 0);
} bucket_copy SECTION(".maps");

SECTION("iter/task") int on_each_go_process(struct task_struct **context)
{
	struct task_struct *task = KERNEL(context[1]);
	u32 pid = task && KERNEL(task->group_leader) == task && KERNEL(task->mm) ? visible_id(task) : 0;

	if (pid && map_lookup(&go_heaps, &pid)) {
		announce((u64)task, settings.alloc_event, 0, 0);
		announce((u64)task, settings.heap_event, 0, 0);
	}
	return 0;
}

// Returns the next one, or 0.
GLOBAL u64 send_bucket(u64 address)
{
	struct bucket_record *copy = array_entry(&bucket_copy, 0);

	if (!copy || read_user(copy->words, BUCKET_HEAD_WORDS * sizeof(u64), address) || copy->words[BUCKET_KIND] != HEAP_BUCKET ||
	    ring_query(&ring, RING_BYTES_UNREAD) > settings.copy_limit_bytes)
		return 0;

	u64 depth = copy->words[BUCKET_DEPTH];

	OPAQUE(depth);
	if (depth <= MAX_BUCKET_FRAMES) {
		u64 bytes = (BUCKET_HEAD_WORDS + depth + MAX_BUCKET_COUNTERS) * sizeof(u64);

		// Newer releases have half as many counters, and the page after the bucket may be untouched.
		copy->address = address;
		if (!read_user(copy->words, bytes, address))
			ring_output(&ring, copy, __builtin_offsetof(struct bucket_record, words) + bytes, RING_NO_WAKEUP);
		else if (!read_user(copy->words, bytes -= MAX_BUCKET_COUNTERS / 2 * sizeof(u64), address))
			ring_output(&ring, copy, __builtin_offsetof(struct bucket_record, words) + bytes, RING_NO_WAKEUP);
	}
	return copy->words[BUCKET_NEXT_OF_ALL];
}

GLOBAL u64 send_buckets(u64 address)
{
	for (int count = 0; count < BUCKETS_AT_ONCE && address; count++)
		address = send_bucket(address);
	return address;
}

// A Go program has several threads. However it ends, one of them gets SIGKILL while its memory is still there.
SECTION("raw_tracepoint/signal_deliver") int on_delivery(u64 *arguments)
{
	if ((int)arguments[0] != SIGKILL)
		return 0;

	struct task_struct *leader = KERNEL(current_task()->group_leader);
	u32 pid = visible_id(leader);
	struct go_heap *known = map_lookup(&go_heaps, &pid);
	struct bucket_record *copy = array_entry(&bucket_copy, 0);

	if (!known || !copy)
		return 0;

	u64 address = user_word(known->buckets), rate = user_word(known->rate);

	// Only the first thread gets to delete it.
	if (map_delete(&go_heaps, &pid))
		return 0;

	int needs_heap = settings.keeps_ended || is_killed_for_memory(leader);
	int most = needs_heap ? MAX_COPIED_BUCKETS : MAX_COPIED_BUCKETS / 4;

	if (!needs_heap && settings.alloc_event == NO_EVENT)
		return 0;
	copy->header = (struct process_header){ RECORD_BUCKET, pid, monotonic_time() };
	for (int count = 0; count < most && address; count += BUCKETS_AT_ONCE)
		address = send_buckets(address);
	announce((u64)leader, settings.alloc_event, FLAG_BUCKETS_SENT, rate);
	announce((u64)leader, settings.heap_event, FLAG_BUCKETS_SENT, rate);
	return 0;
}
