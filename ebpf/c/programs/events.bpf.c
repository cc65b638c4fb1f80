// The programs for any mix of events. Each event has a program of its own, which knows its index.
#define WITH_EVENTS 1
#include "memory/allocators.h"
#include "memory/go_heaps.h"
#include "memory/pages.h"
#include "memory/reading.h"
#include "programs/off_cpu.h"

// What a perf event's program is given.
struct overflow {
	struct saved_registers registers;
	u64 period;
};

#define PROGRAMS_FOR(index)                                                                        \
	SECTION("perf_event") int on_overflow_##index(struct overflow *context)                    \
	{                                                                                          \
		u64 period = context->period;                                                      \
		OPAQUE(period);                                                                    \
		return sample(context, index, settings.events[index].kind == EVENT_TICK ? 1 : period, HAS_REGISTERS); \
	}                                                                                          \
	SECTION("kprobe/any") int on_probe_##index(void *context)                                  \
	{                                                                                          \
		return sample(context, index, 1, HAS_REGISTERS);                                   \
	}                                                                                          \
	SECTION("tracepoint/any/any") int on_tracepoint_##index(void *context)                     \
	{                                                                                          \
		return sample(context, index, 1, 0);                                               \
	}

_Static_assert(MAX_EVENTS == 16, "one line for each event");
PROGRAMS_FOR(0) PROGRAMS_FOR(1) PROGRAMS_FOR(2) PROGRAMS_FOR(3)
PROGRAMS_FOR(4) PROGRAMS_FOR(5) PROGRAMS_FOR(6) PROGRAMS_FOR(7)
PROGRAMS_FOR(8) PROGRAMS_FOR(9) PROGRAMS_FOR(10) PROGRAMS_FOR(11)
PROGRAMS_FOR(12) PROGRAMS_FOR(13) PROGRAMS_FOR(14) PROGRAMS_FOR(15)
