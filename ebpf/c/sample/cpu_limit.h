// Times the sampler, and skips the samples that user space says there is no time for.
// Without a limit the verifier removes the calls.
#pragma once
#include "sample/thinning.h"

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct slowdowns, 1, MAP_MMAPABLE);
} slowdowns SECTION(".maps");

struct pace {
	struct strata strata;
	u64 slowdown;
	u64 started_at;
};

// An event does not interrupt itself.
struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct pace, MAX_EVENTS, 0);
} paces SECTION(".maps");

// Returns the value that makes up for the occurrences that are skipped, or 0 to skip this one.
GLOBAL u64 begin_limited(u32 index, u64 value)
{
	struct slowdowns *wanted = array_entry(&slowdowns, 0);
	struct pace *pace = array_entry(&paces, index);
	struct counters *counts = array_entry(&counters, 0);

	if (!wanted || !pace || !counts)
		return value;

	const volatile struct event_settings *event = event_settings(index);
	u64 slowdown = event->kind == EVENT_TICK ? READ_ONCE(wanted->of_ticks) : READ_ONCE(wanted->of_others);

	pace->started_at = monotonic_time();
	if (slowdown <= 1 || event->kind == EVENT_MEMORY)
		return value;
	if (pace->slowdown != slowdown)
		pace->strata = (struct strata){};
	pace->slowdown = slowdown;
	// A long block is still taken as it is.
	value = event->kind == EVENT_OFF_CPU ? stratify(&pace->strata, value, slowdown * event->unit)
					     : stratify(&pace->strata, 1, slowdown) * value;
	if (!value)
		count_one(&counts->skipped_by_cpu_limit);
	return value;
}

GLOBAL int end_limited(u32 index)
{
	struct pace *pace = array_entry(&paces, index);
	struct counters *counts = array_entry(&counters, 0);

	if (pace && counts)
		__sync_fetch_and_add(&counts->run_nanos, monotonic_time() - pace->started_at);
	return 0;
}
