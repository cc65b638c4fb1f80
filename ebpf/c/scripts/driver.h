// Drives the hooks of the runtimes, names the frames that they yield, and sends those.
//
// Hooks are called side by side and not from one another, so that no chain of calls is deeper than 6.
#pragma once
#include "scripts/configs.h"
#include "scripts/naming.h"

// Written by build.rs. It includes each file of runtimes/, and defines EACH_RUNTIME.
#include "runtime_list.h"

// The compiler makes each of these a direct call, or nothing where the hook is null.
#define CALL_IF_CHOSEN(name, number, walker, hook, ...) \
	(walker) == (number) && name##_runtime.hook ? name##_runtime.hook(__VA_ARGS__) :
#define CALL_RUNTIME(walker, hook, otherwise, ...) (EACH_RUNTIME(CALL_IF_CHOSEN, walker, hook, __VA_ARGS__)(otherwise))

// A frame pointer further than this from the stack pointer is not followed.
#define MAX_FOLLOWED_FRAME_BYTES (1 << 20)

// Adds the frame that a hook has yielded. The first with its key is preceded by its description.
INLINE void name_yielded_frame(struct script_scratch *script, struct scratch *state)
{
	u64 key = script->yielded.key;
	u32 walker = script->config.walker;

	if (!key)
		return;
	if (state->is_forked && script->may_share) {
		if (recall_key(key)) {
			key = script->last_key;
		} else {
			begin_sharing(script);
			CALL_RUNTIME(walker, describe, 0);
			key = share_key(key);
		}
	}
	if (begin_description(script, key)) {
		CALL_RUNTIME(READ_ONCE(script->config.walker), describe, 0);
		send_description();
	}
	commit_frame(script, key);
}

// ---- Runtimes whose frames lie on the native stack ----

INLINE int has_room_for_frames(struct script_scratch *script)
{
	return script->count < MAX_SCRIPT_FRAMES - 1;
}

// Has a runtime step over the frame at hand, which is in code that it has generated.
INLINE int unwind_generated_frame(struct script_scratch *script, struct scratch *state)
{
	u32 walker = state->mapping.stepper - STEPPER_RUNTIME;

	if (state->mapping.names_config && !use_mapping_config(state))
		return OUTCOME_MISS;
	if (state->mapping.names_config && !has_room_for_frames(script))
		return OUTCOME_TOO_DEEP;
	script->stack_address = state->regs.value[REG_STACK];
	return CALL_RUNTIME(walker, unwind, OUTCOME_BY_FRAME_POINTER);
}

// Shows the frame at hand, which keeps a frame pointer, to the runtime that looks at such frames.
INLINE int visit_frame(struct script_scratch *script, struct scratch *state, u64 stack_address)
{
	if (state->loaded_config != state->visiting_config && !use_config(state->visiting_config))
		return OUTCOME_CONTINUE;
	if (!has_room_for_frames(script))
		return OUTCOME_TOO_DEEP;

	u32 walker = script->config.walker;

	script->stack_address = stack_address;
	CALL_RUNTIME(walker, visit, 0);
	return OUTCOME_CONTINUE;
}

GLOBAL int follow_frame_pointer(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME];

	if (frame - regs->value[REG_STACK] > MAX_FOLLOWED_FRAME_BYTES || visit_frame(script, state, frame) != OUTCOME_CONTINUE)
		return 0;
	name_yielded_frame(script, state);
	regs->pc = WITHOUT_SIGNATURE(stack_word(frame + 8)) - 1;
	regs->value[REG_FRAME] = stack_word(frame);
	regs->value[REG_STACK] = frame + 16;
	regs->known = REGISTER_BIT(REG_STACK) | REGISTER_BIT(REG_FRAME);
	return 1;
}

// A runtime may move what its frames point to, so they are found now, also beyond a miss.
GLOBAL int follow_frame_pointers(void)
{
	for (int depth = 0; depth < MAX_SCRIPT_FRAMES && follow_frame_pointer(); depth++)
		;
	return 0;
}

// ---- Runtimes that have a stack of their own ----

INLINE u64 start_of_path(struct thread_path *path, u64 thread_pointer, u64 program_start)
{
	u64 halves = (u64)(u32)path->hop[1] << 32 | (u32)path->hop[0];

	if (path->kind == PATH_BY_HOPS)
		return path->length ? thread_pointer : 0;
	return path->kind == PATH_INTO_PROGRAM ? program_start + halves : halves;
}

// Follows each path, until the runtime accepts what is at its end.
GLOBAL int find_thread_state(u64 thread_pointer, u64 program_start)
{
	struct script_scratch *script = this_script();

	for (int choice = 0; script && choice < THREAD_PATHS; choice++) {
		struct thread_path *path = &script->config.paths[choice];
		u64 thread = start_of_path(path, thread_pointer, program_start);

		for (int hop = 0; hop < MAX_HOPS && hop < path->length && thread; hop++)
			thread = user_word(thread + path->hop[hop]);
		if (thread && CALL_RUNTIME(READ_ONCE(script->config.walker), begin, 0, thread))
			return 1;
	}
	return 0;
}

GLOBAL int take_script_step(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return SCRIPT_UNREADABLE;

	u32 walker = script->config.walker;
	int outcome = CALL_RUNTIME(walker, step, SCRIPT_UNREADABLE);

	name_yielded_frame(script, state);
	return outcome;
}

// Says whether the configuration with this index is to be walked, and if so loads it.
GLOBAL int begin_own_stack(u32 index)
{
	struct scratch *state = this_cpu();
	struct slab *slab = state ? slab_of(state->config_set) : 0;

	if (!state || !slab)
		return 0;

	u32 position = config_in_set(state->config_set, index);
	struct walk_config *config = word_at(slab, position);

	return config->flags & WALK_OWN_STACK && config->walker != state->probed_walker && use_config(position);
}

// Walks the stack of the process's runtime with this index. Says whether there is a further runtime.
GLOBAL int walk_own_stack(u32 index)
{
	struct scratch *state = this_cpu();

	if (!state || index >= state->config_count)
		return 0;
	if (begin_own_stack(index)) {
		struct sample_header *header = &state->header;
		int outcome = find_thread_state(header->thread_pointer, header->program_start) ? SCRIPT_CONTINUE : SCRIPT_NO_THREAD;

		for (int step = 0; step < MAX_SCRIPT_FRAMES && outcome == SCRIPT_CONTINUE; step++)
			outcome = take_script_step();
		end_script_walk(outcome);
	}
	return index + 1 < state->config_count;
}

INLINE void walk_own_stacks(void)
{
	for (u32 index = 0; index < MAX_RUNTIMES; index++) {
		if (!walk_own_stack(index))
			break;
	}
}

// ---- Before and after ----

GLOBAL int begin_scripts(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return 0;
	state->loaded_config = state->visiting_config = NO_CONFIG;
	state->loaded_key = state->config_count = state->probed_walker = state->walk_flags = 0;
	state->needs_stack_pointers = state->stack_pointer_count = 0;
	state->leaf_stack_pointer = state->regs.value[REG_STACK];
	if (settings.script_stacks)
		choose_configs(state);
	// The sample says that it was walked, even if it has no such frame.
	if (state->visiting_config != NO_CONFIG)
		use_config(state->visiting_config);
	return 0;
}

GLOBAL int finish_scripts(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;
	if (state->loaded_config != NO_CONFIG)
		send_script_frames(script, &state->header);
	state->loaded_config = NO_CONFIG;
	return 0;
}
