// The rules for the return addresses that a CPU has lately seen. Finding a rule in the store touches
// five or six cache lines, all of them cold between two ticks; this touches one.
#pragma once
#include "base/state.h"

#define CACHED_RULE_BITS 10

struct cached_rule {
	u64 tag;
	struct rule rule;
};

struct rule_cache {
	struct cached_rule entry[1 << CACHED_RULE_BITS];
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct rule_cache, SCRATCH_LEVELS, 0);
} rule_cache SECTION(".maps");

// It stands for an address under one mapping list, and a list never changes.
INLINE u64 rule_tag(const struct scratch *state)
{
	return state->regs.pc ^ state->list_salt;
}

INLINE struct cached_rule *cached_rule(u64 tag)
{
	struct rule_cache *cache = array_entry(&rule_cache, scratch_level());
	u64 index = tag * 0x9e3779b97f4a7c15 >> (64 - CACHED_RULE_BITS);

	OPAQUE(index);
	return cache ? &cache->entry[index % (1 << CACHED_RULE_BITS)] : 0;
}

GLOBAL int cache_rule(void)
{
	struct scratch *state = this_cpu();
	struct cached_rule *cached = state ? cached_rule(rule_tag(state)) : 0;

	if (state && cached)
		*cached = (struct cached_rule){ rule_tag(state), state->rule };
	return 0;
}
