// Sends the span that the sampled thread is in.
#pragma once
#include "sample/program.h"
#include "sample/spans.h"

INLINE int send_span(u32 position)
{
	struct scratch *state = this_cpu();
	struct span_record *span = this_span();
	struct slab *slab = slab_of(position);

	if (!state || !span || !slab || !read_span(word_at(slab, position), state, span))
		return 0;

	u64 bytes = __builtin_offsetof(struct span_record, labels) + span->label_bytes;

	span->kind = RECORD_SPAN;
	span->cpu = state->header.cpu;
	span->time = state->header.time;
	OPAQUE(bytes);
	if (bytes <= sizeof *span)
		ring_output(&ring, span, bytes, RING_NO_WAKEUP);
	return 0;
}

_Static_assert(WORDS(struct trace_config) <= SLAB_SLACK_WORDS, "it is read in place");

// A process without a config costs one look-up in the directory.
INLINE void add_span(struct scratch *state, struct task_struct *task, struct recent_process *recent)
{
	s32 position = find_record(KEY_TRACES | state->header.pid);

	// The workers that io_uring adds to a process have no registers, and another thread's pointer.
	if (position == NO_RECORD || !state->saved.ip)
		return;
	note_program(state, task, recent);
	send_span(position);
}
