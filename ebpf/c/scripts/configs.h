// Finds the walk configurations of a process, and switches from one to another.
#pragma once
#include "base/tables.h"
#include "scripts/contract.h"

#define NO_CONFIG ((u32)NO_RECORD)

// Stands for an executable in one set of cgroups. No process can choose another's.
INLINE u64 service_key(u64 executable_key, u64 cgroup_key)
{
	return mix(executable_key ^ cgroup_key) | 1;
}

// The position of the set with this key, or NO_CONFIG.
GLOBAL int find_config_set(u64 key)
{
	u32 position = find_record(KEY_CONFIGS | key >> 1);
	struct slab *slab = position == NO_CONFIG ? 0 : slab_of(position);

	return slab && ((struct config_set *)word_at(slab, position))->key == key ? position : NO_CONFIG;
}

INLINE u32 config_in_set(u32 set, u32 index)
{
	return set + WORDS(struct config_set) + index * WORDS(struct walk_config);
}

// Sends the frames that have been added. A sample may have several such records for one runtime.
INLINE void send_script_frames(struct script_scratch *script, struct sample_header *sample)
{
	struct script_stack *stack = script->count ? array_entry(&script_stack, scratch_level()) : 0;
	u64 bytes = sizeof stack->header + script->count * sizeof(struct script_frame), result = script->result;

	script->count = 0;
	if (!stack)
		return;
	stack->header = (struct script_header){ RECORD_SCRIPT_STACK, sample->cpu, result, sample->time };
	OPAQUE(bytes);
	OPAQUE(result);
	if (result < MAX_RUNTIMES && (bytes > sizeof *stack || ring_output(&ring, stack, bytes, RING_NO_WAKEUP)))
		sample->scripts[result].outcome = SCRIPT_UNREADABLE;
}

// Gives the frames that follow their entry in the sample's `scripts`. Returns 0 if there is no room.
INLINE int begin_script_frames(struct script_scratch *script, struct sample_header *sample, u32 layout_id)
{
	for (int index = 0; index < MAX_RUNTIMES; index++) {
		struct script_result *result = &sample->scripts[index];

		if (!result->layout_id)
			*result = (struct script_result){ .layout_id = layout_id, .outcome = SCRIPT_WHOLE };
		if (result->layout_id != layout_id)
			continue;
		__builtin_memset(script->own, 0, sizeof script->own);
		script->result = index;
		script->memo_salt = sample->time + layout_id;
		script->count = script->stack_address = script->stack_flags = script->last_key = 0;
		script->yielded.key = script->may_share = script->memo_tag = script->lasting_tag = 0;
		close_window(&script->windows[0]);
		close_window(&script->windows[1]);
		return 1;
	}
	return 0;
}

// Loads the configuration at this position of the store, for the frames that follow.
GLOBAL int use_config(u32 position)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();
	struct slab *slab = slab_of(position);

	if (!script || !state || !slab)
		return 0;
	if (state->loaded_config != NO_CONFIG)
		send_script_frames(script, &state->header);
	state->loaded_config = NO_CONFIG;
	state->loaded_key = 0;
	if (read_kernel(&script->config, sizeof script->config, word_at(slab, position)) ||
	    !begin_script_frames(script, &state->header, script->config.layout_id))
		return 0;
	state->loaded_config = position;
	return 1;
}

// For an `unwind` hook whose mapping names a configuration. Says whether that is still in the store.
INLINE int use_mapping_config(struct scratch *state)
{
	if (state->loaded_key == state->mapping.bias)
		return 1;

	u32 set = find_config_set(state->mapping.bias);

	if (set == NO_CONFIG || !use_config(config_in_set(set, 0)))
		return 0;
	state->loaded_key = state->mapping.bias;
	state->needs_stack_pointers = 1;
	return 1;
}

// Of the set that is most particular to the sampled process.
INLINE void choose_configs(struct scratch *state)
{
	struct sample_header *header = &state->header;
	u32 general = find_config_set(header->executable_key);

	if (general == NO_CONFIG)
		return;

	u32 set = find_config_set(header->family_key);

	if (set == NO_CONFIG)
		set = find_config_set(service_key(header->executable_key, header->cgroup_key));
	if (set == NO_CONFIG)
		set = general;

	struct slab *slab = slab_of(set);

	if (!slab)
		return;
	state->config_set = set;
	state->config_count = ((struct config_set *)word_at(slab, set))->count;
	for (u32 index = 0; index < MAX_RUNTIMES && index < state->config_count; index++) {
		u32 flags = ((struct walk_config *)word_at(slab, config_in_set(set, index)))->flags;

		state->walk_flags |= flags;
		state->needs_stack_pointers |= flags & WALK_HAS_STACK_ADDRESSES;
		if (flags & WALK_FRAME_POINTERS && state->visiting_config == NO_CONFIG)
			state->visiting_config = config_in_set(set, index);
	}
}

// Sends the frames of a walk, and says in the sample how that ended.
GLOBAL int end_script_walk(u32 outcome)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 result = script->result;

	OPAQUE(result);
	if (result < MAX_RUNTIMES) {
		state->header.scripts[result].outcome = outcome == SCRIPT_CONTINUE ? SCRIPT_TOO_DEEP : outcome;
		state->header.scripts[result].flags = script->stack_flags;
	}
	send_script_frames(script, &state->header);
	return 0;
}
