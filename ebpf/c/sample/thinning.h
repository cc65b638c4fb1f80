// Takes fewer samples than there are occurrences, with values whose expected sum is the true one.
#pragma once
#include "base/state.h"

// While the debt is over the burst, every so many samples halve the rate.
#define SAMPLES_PER_HALVING 16
#define MAX_HALVINGS 24

// Cuts a running total into units and picks one random point in each. Unlike a fixed stride it
// cannot fall into step with a loop, and unlike a coin it keeps the total right to within a unit.
struct strata {
	u64 position;
	u64 pick; // one more than the point, so that 0 is a start
};

struct limiter {
	struct strata strata;
	u64 debt;
	u64 time;
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct limiter, MAX_EVENTS, 0);
} limiters SECTION(".maps");

INLINE u64 random_below(u64 limit)
{
	return ((u64)random_word() << 32 | random_word()) % (limit ?: 1);
}

// The value to report for `amount`, or 0 to skip it. An amount of a unit or more is reported as it is.
INLINE u64 stratify(struct strata *strata, u64 amount, u64 unit)
{
	if (amount >= unit)
		return amount;
	if (!strata->pick)
		strata->pick = 1 + random_below(unit);

	u64 end = strata->position + amount, value = strata->position < strata->pick && strata->pick <= end ? unit : 0;

	if (end >= unit) {
		end -= unit;
		strata->pick = 1 + random_below(unit);
		value += strata->pick <= end ? unit : 0;
	}
	strata->position = end;
	return value;
}

// Either 0 or at least `least`, and `value` on average.
INLINE u64 raise_to(u64 value, u64 least)
{
	return value >= least ? value : random_below(least) < value ? least : 0;
}

// The chance of being taken depends only on the past, and the value makes up for it. A value
// that is large for the present rate, such as one long block, is always taken. The caller charges for the sample.
INLINE u64 limit_rate(struct limiter *limiter, const volatile struct event_settings *event, u64 value, u64 now)
{
	u64 repaid = now - limiter->time, halvings = 0;

	limiter->debt = limiter->debt > repaid ? limiter->debt - repaid : 0;
	limiter->time = now;
	if (limiter->debt > event->burst_nanos)
		halvings = 1 + (limiter->debt - event->burst_nanos) / (SAMPLES_PER_HALVING * event->cost_nanos);
	// What a full ring refuses is lost with its value.
	if (ring_query(&ring, RING_BYTES_UNREAD) > settings.thin_at_bytes)
		halvings += 6;

	u64 unit = event->kind == EVENT_OFF_CPU || event->kind == EVENT_MEMORY ? event->unit : value;

	return raise_to(value, unit << (halvings < MAX_HALVINGS ? halvings : MAX_HALVINGS));
}

// Scales the value of the sample in the making. Returns 0 if it is skipped.
GLOBAL int thin(u32 index)
{
	struct scratch *state = this_cpu();
	struct limiter *limiter = array_entry(&limiters, index);
	struct counters *counts = array_entry(&counters, 0);

	if (!state || !limiter || !counts)
		return 0;

	struct sample_header *header = &state->header;
	const volatile struct event_settings *event = event_settings(index);

	if (event->kind == EVENT_MEMORY)
		return 1;
	// Blocks have been through the strata of their threads.
	if (event->kind != EVENT_OFF_CPU && !(header->value = stratify(&limiter->strata, header->value, event->unit))) {
		count_one(&counts->skipped_by_every);
		return 0;
	}
	if (event->cost_nanos && !(header->value = limit_rate(limiter, event, header->value, header->time))) {
		count_one(&counts->skipped_by_rate_limit);
		return 0;
	}
	limiter->debt += event->cost_nanos;
	return 1;
}
