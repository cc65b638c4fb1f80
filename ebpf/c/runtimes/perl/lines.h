// Finds the line of a call, where that is not the line of the last statement that has begun.
//
// Perl does not begin a statement that is alone in its block, as in `if (…) { call() }`. The op for that stays
// in the tree, with its line. Like `caller`, this seeks the first op that leads to where the call returns.
#pragma once
#include "runtimes/perl/state.h"

// A search visits the square of this at most.
#define PERL_SEARCH_ROUNDS 64
// Once one walk has visited this many ops, its further frames have the lines of their statements.
#define PERL_MAX_VISITED_OPS 8192
#define PERL_MAX_MARKS (HASHED_BYTES / sizeof(u64))
#define PERL_OP_NULL 0

// `text` holds a stack of the depths and lines of such statements around the cursor. The first is for none.
INLINE u64 *perl_mark(struct script_scratch *script)
{
	return masked((u8 *)script->text, HASHED_BYTES, PERL_WALK(script)->marks * sizeof(u64));
}

// Moves the cursor one op on. Says whether the search goes on.
GLOBAL int visit_perl_op(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	walk->visited_ops++;
	if (walk->marks >= PERL_MAX_MARKS - 1 || copy_up_to(script->object, OBJECT_COPY_BYTES, layout->op_bytes, walk->cursor))
		return 0;

	u32 bits = COPIED(u16, script->object, layout->op_bits), type = bits & layout->op_type_mask;

	if (!walk->is_climbing) {
		if (walk->depth && type == PERL_OP_NULL && COPIED(u64, script->object, layout->op_target) == layout->op_nextstate) {
			walk->marks += *perl_mark(script) >> 32 != walk->depth;
			*perl_mark(script) = (u64)walk->depth << 32 | COPIED(u32, script->object, layout->cop_line);
		}
		if (COPIED(u64, script->object, layout->op_next) == walk->sought_op && type != layout->op_scope) {
			walk->sought_op = 0;
			return 0;
		}
		if (COPIED(u8, script->object, layout->op_flags) & layout->op_has_children &&
		    COPIED(u64, script->object, layout->op_first)) {
			walk->cursor = COPIED(u64, script->object, layout->op_first);
			walk->depth++;
			return 1;
		}
	}
	if (!walk->depth)
		return 0;
	// The last child points to its parent.
	walk->cursor = COPIED(u64, script->object, layout->op_sibling);
	walk->is_climbing = !(bits & layout->op_has_sibling);
	if (walk->is_climbing) {
		walk->marks -= *perl_mark(script) >> 32 == walk->depth;
		walk->depth--;
	}
	return 1;
}

GLOBAL int visit_perl_ops(void)
{
	for (int round = 0; round < PERL_SEARCH_ROUNDS; round++) {
		if (!visit_perl_op())
			return 0;
	}
	return 1;
}

// For the frame at hand. 0 if it is the line of the statement.
INLINE u32 find_perl_line(void)
{
	struct script_scratch *script = this_script();

	if (!script || !PERL_WALK(script)->call_site)
		return 0;

	struct perl_walk *walk = PERL_WALK(script);

	walk->depth = walk->marks = walk->is_climbing = script->text[0] = 0;
	for (int round = 0; round < PERL_SEARCH_ROUNDS && visit_perl_ops(); round++)
		;
	return walk->sought_op ? 0 : *perl_mark(script);
}
