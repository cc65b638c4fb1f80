// Reads Perl's stacks of contexts, and finds those with which a call of the run loop begins.
#pragma once
#include "runtimes/perl/state.h"

#define PERL_CONTEXT_TYPE_MASK 0xf
// That of a `sort` block.
#define PERL_CONTEXT_NULL 0
#define PERL_MAX_NATIVE_STACK_BYTES (1 << 30)

enum perl_progress { PERL_AT_CONTEXT, PERL_PASSING, PERL_AT_ROOT, PERL_FAULT };

INLINE u32 perl_op_type(struct script_scratch *script, u64 op)
{
	return user_word(op + PERL(script)->op_bits) & PERL(script)->op_type_mask;
}

INLINE int enter_perl_stack(struct script_scratch *script, u64 info)
{
	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	if (copy_up_to(script->frame, FRAME_COPY_BYTES, layout->info_bytes, info))
		return PERL_FAULT;
	walk->outer_info = COPIED(u64, script->frame, layout->info_previous);
	walk->is_multicall = COPIED(u32, script->frame, layout->info_type) == layout->info_multicall;
	walk->contexts = COPIED(u64, script->frame, layout->info_contexts);
	walk->index = (u32)(COPIED(u32, script->frame, layout->info_top) + 1);
	walk->frames_end = layout->info_top_frame ? (u32)(COPIED(u32, script->frame, layout->info_top_frame) + 1) : walk->index;
	return PERL_PASSING;
}

// Copies the next context to `frame`. Magic, `sort` and destructors each run on a stack of their own.
GLOBAL int load_perl_context(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return PERL_FAULT;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	if (!walk->index)
		return walk->outer_info ? enter_perl_stack(script, walk->outer_info) : PERL_AT_ROOT;
	walk->index--;
	if (copy_up_to(script->frame, FRAME_COPY_BYTES, layout->context_bytes, walk->contexts + walk->index * layout->context_bytes))
		return PERL_FAULT;

	u32 type = script->frame[0] & PERL_CONTEXT_TYPE_MASK;

	// A context that has just been counted still has the type of the last one in its place.
	if (type == layout->context_eval)
		return script->frame[0] & layout->is_try || walk->index >= walk->frames_end ? PERL_PASSING : PERL_AT_CONTEXT;
	if (type == layout->context_sub || type == layout->context_format || type == layout->context_defer)
		return PERL_AT_CONTEXT;
	return type == PERL_CONTEXT_NULL ? PERL_AT_CONTEXT : PERL_PASSING;
}

// C code saves the op at hand before it calls Perl code. Says whether the save stack ends with that at this
// height. An op on the native stack belongs to an earlier call from C, of an XS sub, which has no context.
INLINE int find_saved_op(struct script_scratch *script, u64 height)
{
	struct perl_walk *walk = PERL_WALK(script);

	read_user(script->text, 2 * sizeof(u64), walk->save_stack + (height - 2) * sizeof(u64));
	if (script->text[1] != PERL(script)->saved_op)
		return 0;
	if (script->text[0] - walk->stack_pointer < PERL_MAX_NATIVE_STACK_BYTES)
		script->stack_address = script->text[0];
	return 1;
}

// The flags that say whether a call of the run loop begins with the context in `frame`.
GLOBAL int perl_entry_flags(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);
	u32 type = script->frame[0] & PERL_CONTEXT_TYPE_MASK;
	u64 height = COPIED(u32, script->frame, layout->context_save_index);

	if (type == PERL_CONTEXT_NULL || type == layout->context_defer)
		return SCRIPT_ENTRY | PERL_FRAME_BLOCK;
	if (type == layout->context_sub && script->frame[0] & layout->is_multicall) {
		// MULTICALL saves it within the context, and `sort` not at all.
		if (walk->is_multicall && !(script->frame[0] & layout->is_in_pattern))
			find_saved_op(script, height + 2);
		return SCRIPT_ENTRY | PERL_FRAME_BLOCK;
	}
	// The last op of a block returns to nothing too, and so does the sub within an `eval` of C code.
	if (COPIED(u64, script->frame, layout->context_return_op) || !find_saved_op(script, height))
		return 0;
	if (walk->index && !copy_up_to(script->object, OBJECT_COPY_BYTES, layout->context_save_index + sizeof(u32),
				       walk->contexts + (walk->index - 1) * layout->context_bytes)) {
		u32 outer = script->object[0] & PERL_CONTEXT_TYPE_MASK;
		int has_saved_op = outer == layout->context_sub ? script->object[0] & layout->is_in_pattern
								: outer != PERL_CONTEXT_NULL && outer == layout->context_defer;

		if (outer != layout->context_substitution && height <= COPIED(u32, script->object, layout->context_save_index))
			return 0;
		if (has_saved_op && perl_op_type(script, script->text[0]) != layout->op_entersub)
			return 0;
	}
	return type == layout->context_eval ? SCRIPT_ENTRY | PERL_FRAME_TRAP : SCRIPT_ENTRY;
}
