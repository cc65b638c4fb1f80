// `alloc` and `heap`, from probes in allocators. A call is followed from its first instruction to
// the one that returns. A return probe would change the return address, which some programs do not survive.
#pragma once
#include "memory/live.h"

// An allocator that calls another has used no more stack than this, and does so only a few times. A call
// can stay open because it has thrown an exception.
#define MAX_ALLOCATOR_STACK_BYTES 4096
#define MAX_INNER_CALLS 8

struct allocating_thread {
	// Of the call that is open. The stack pointer is the same at its end.
	u64 stack, bytes, result_at, inner_calls;
	// The program that the thread has begun to shut down, and when.
	u64 ending_program, ending_since;
};

// By the address of the task.
struct {
	TABLE_FIELDS(MAP_LRU_HASH, u64, struct allocating_thread, 1);
} allocating_threads SECTION(".maps");

INLINE struct allocating_thread *known_thread(void)
{
	struct task_struct *task = current_task();

	return map_lookup(&allocating_threads, &task);
}

INLINE struct allocating_thread *this_thread(void)
{
	struct task_struct *task = current_task();
	struct allocating_thread *thread = known_thread(), first = {};

	if (thread)
		return thread;
	map_update(&allocating_threads, &task, &first, 0);
	return known_thread();
}

// The outer call counts, since the inner one's result may not be what is freed later. A tail call
// takes its place.
GLOBAL int begin_call(u64 stack, u64 bytes, u64 result_at)
{
	struct allocating_thread *thread = this_thread();

	if (!thread || (thread->stack - stack - 1 < MAX_ALLOCATOR_STACK_BYTES && thread->inner_calls++ < MAX_INNER_CALLS))
		return 0;
	thread->stack = stack;
	thread->bytes = bytes;
	thread->result_at = result_at;
	thread->inner_calls = 0;
	return 0;
}

// Before the call, since another thread may get the address before it returns.
GLOBAL int release_block(u64 address)
{
	if (!address || settings.heap_event == NO_EVENT || !running_switches())
		return 0;

	struct live_key key = { address, current_program() };
	struct live_entry *entry = map_lookup(&live, &key);

	if (!entry || entry->state != LIVE_IN_USE)
		return 0;

	struct allocating_thread *thread = known_thread();

	if (settings.keeps_ended && thread && thread->ending_program == key.program && entry->time < thread->ending_since)
		entry->state = LIVE_RELEASED_AT_END;
	else
		forget(&key);
	return 0;
}

#define ALLOCATOR_PROGRAM(name) SECTION("kprobe/any") int name(struct saved_registers *call)

ALLOCATOR_PROGRAM(on_malloc)
{
	return begin_call(call->sp, FIRST_ARGUMENT(call), 0);
}

ALLOCATOR_PROGRAM(on_calloc)
{
	return begin_call(call->sp, FIRST_ARGUMENT(call) * SECOND_ARGUMENT(call), 0);
}

ALLOCATOR_PROGRAM(on_memalign)
{
	return begin_call(call->sp, SECOND_ARGUMENT(call), 0);
}

ALLOCATOR_PROGRAM(on_posix_memalign)
{
	return begin_call(call->sp, THIRD_ARGUMENT(call), FIRST_ARGUMENT(call));
}

ALLOCATOR_PROGRAM(on_realloc)
{
	release_block(FIRST_ARGUMENT(call));
	return begin_call(call->sp, SECOND_ARGUMENT(call), 0);
}

ALLOCATOR_PROGRAM(on_reallocarray)
{
	release_block(FIRST_ARGUMENT(call));
	return begin_call(call->sp, SECOND_ARGUMENT(call) * THIRD_ARGUMENT(call), 0);
}

ALLOCATOR_PROGRAM(on_free)
{
	return release_block(FIRST_ARGUMENT(call));
}

// Destructors and an interpreter's shutdown free what has leaked until then.
ALLOCATOR_PROGRAM(on_shutdown)
{
	struct allocating_thread *thread = this_thread();
	u64 program = current_program();

	if (thread && thread->ending_program != program) {
		thread->ending_program = program;
		thread->ending_since = monotonic_time();
	}
	return 0;
}

// Returns what the sample of these bytes is to stand for, or 0.
GLOBAL u64 weigh_bytes(u32 event, u64 bytes)
{
	struct limiter *limiter = array_entry(&limiters, event);

	bytes = limiter ? stratify(&limiter->strata, bytes, event_settings(event)->unit) : 0;
	return bytes ? limit_bytes(event, bytes) : 0;
}

// Returns the block, or 0 if the call has failed.
GLOBAL u64 block_returned(u64 result)
{
	struct allocating_thread *thread = known_thread();

	if (thread && thread->result_at)
		return (int)result ? 0 : user_word(thread->result_at);
	return result;
}

// The bytes that the call has asked for which ends at this stack pointer.
GLOBAL u64 bytes_of_call(u64 stack)
{
	struct allocating_thread *thread = known_thread();

	if (!thread || thread->stack != stack)
		return 0;
	thread->stack = 0;
	return thread->bytes;
}

INLINE int end_call(struct saved_registers *call, u64 result)
{
	u64 bytes = bytes_of_call(call->sp), address = bytes ? block_returned(result) : 0, weight, time;

	if (!address)
		return 0;
	if ((weight = weigh_bytes(settings.alloc_event, bytes)))
		sample_with(call, settings.alloc_event, weight, HAS_REGISTERS, bytes);
	if ((weight = weigh_bytes(settings.heap_event, bytes)) && (time = sample_level(call, settings.heap_event, weight, HAS_REGISTERS))) {
		u64 program = current_program();

		make_way(address, program);
		remember(address, program, time, weight, bytes);
	}
	return 0;
}

ALLOCATOR_PROGRAM(on_allocator_return)
{
	return end_call(call, RETURN_VALUE(call));
}

ALLOCATOR_PROGRAM(on_filling)
{
	return end_call(call, FIRST_ARGUMENT(call));
}

// A thread of a runtime gets a new buffer to allocate from, and the fourth argument is the size of the
// object that did not fit. For an object that gets memory of its own, that argument is an address.
ALLOCATOR_PROGRAM(on_refill)
{
	u64 bytes = THIRD_ARGUMENT(call), object = FOURTH_ARGUMENT(call), weight = weigh_bytes(settings.alloc_event, bytes);

	if (weight)
		sample_with(call, settings.alloc_event, weight, HAS_REGISTERS, object < bytes ? object : bytes);
	return 0;
}
