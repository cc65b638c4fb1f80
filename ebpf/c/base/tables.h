// Look-ups in the table store, which user space fills through shared memory.
#pragma once
#include "base/state.h"

struct slab {
	u32 word[SLAB_WORDS + SLAB_SLACK_WORDS];
};

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct bucket, DIRECTORY_BUCKETS, MAP_MMAPABLE);
} directory SECTION(".maps");

struct slab_map {
	ARRAY_FIELDS(MAP_ARRAY, struct slab, 1, MAP_MMAPABLE);
};

struct {
	ARRAY_FIELDS(MAP_ARRAY_OF_MAPS, u32, 1, 0);
	struct slab_map *values[];
} slabs SECTION(".maps");

#define NO_RECORD (-1)

// The position of the record with this key.
INLINE s32 find_record(u32 key)
{
	struct bucket *bucket = array_entry(&directory, key % DIRECTORY_BUCKETS);

	if (!bucket)
		return NO_RECORD;
	for (int way = 0; way < DIRECTORY_WAYS; way++) {
		u64 entry = READ_ONCE(bucket->entry[way]);

		if (entry >> 32 == key)
			return entry;
	}
	return NO_RECORD;
}

INLINE struct slab *slab_of(u32 position)
{
	void *map = array_entry(&slabs, position >> SLAB_SHIFT);

	return map ? array_entry(map, 0) : 0;
}

INLINE void *word_at(struct slab *slab, u64 position)
{
	OPAQUE(position);
	return &slab->word[position & (SLAB_WORDS - 1)];
}

#define WORDS(type) (sizeof(type) / sizeof(u32))

// Selects the mapping list of the sampled process, unless it describes an earlier program.
INLINE void open_mapping_list(struct scratch *state)
{
	struct sample_header *header = &state->header;
	u32 position = find_record(KEY_PROCESS | header->pid);
	struct slab *slab = slab_of(position);

	state->list_count = 0;
	state->list_salt = header->process_key;
	state->mapping.end = 0;
	if (!slab)
		return;

	struct mapping_list *list = word_at(slab, position);

	if (list->generation.start_time != header->generation.start_time ||
	    list->generation.exec_count != header->generation.exec_count)
		return;
	header->mappings_as_of = list->as_of;
	state->list_count = list->count;
	state->list_salt = mix(mix(header->process_key ^ list->as_of) + position);
	state->list_position = position + WORDS(struct mapping_list);
}

// Loads `mapping` with the last one that starts at or below the current frame.
GLOBAL int load_mapping(void)
{
	struct scratch *state = this_cpu();

	if (!state || !state->list_count)
		return 0;

	struct slab *slab = slab_of(state->list_position);
	u64 first = state->list_position, count = state->list_count;

	if (!slab)
		return 0;
	for (int round = 0; round < MAPPING_SEARCH_STEPS && count > 1; round++) {
		u64 half = count / 2, middle = first + half * WORDS(struct mapping);

		if (((struct mapping *)word_at(slab, middle))->start <= state->regs.pc)
			first = middle;
		count -= half;
	}
	state->mapping = *(struct mapping *)word_at(slab, first);
	return 1;
}

// Loads `rule` for the code at `address`, which has its mapping's bias added.
GLOBAL int load_rule(u64 address)
{
	struct scratch *state = this_cpu();
	u32 chunk = find_record(address >> CHUNK_SHIFT);
	struct slab *slab = slab_of(chunk);

	if (!state || !slab)
		return 0;

	u64 offset = address & ((1 << CHUNK_SHIFT) - 1), span = offset >> SPAN_SHIFT;
	u16 *bounds = (u16 *)word_at(slab, chunk + span / 2) + span % 2;
	u64 first = (u64)chunk + bounds[0], count = (u16)(bounds[1] - bounds[0]) + 1;

	for (int round = 0; round <= SPAN_SHIFT && count > 1; round++) {
		u64 half = count / 2;
		// All ones if the middle row starts at or below the offset: no branch to mispredict.
		s64 is_below = (s64)((*(u32 *)word_at(slab, first + half) >> 16) - offset - 1) >> 63;

		OPAQUE(is_below);
		first += half & is_below;
		count -= half;
	}

	u16 rule = *(u32 *)word_at(slab, first);

	state->rule = *(struct rule *)word_at(slab, (u64)chunk + rule);
	return 1;
}
