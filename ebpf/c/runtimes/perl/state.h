// What a walk of Perl's contexts keeps between its steps.
#pragma once
#include "scripts/naming.h"

struct perl_walk {
	u64 op, save_stack, stack_pointer;
	u64 jump;	     // the JMPENV to read next
	u64 contexts, index; // the context to read next is the one below that index
	u64 frames_end;	     // from 5.32: no sub or eval has this index, or a higher one
	u64 outer_info;
	// Where the next frame is: its statement, and the op that it goes on with after its call.
	u64 cop, return_op;
	u32 is_multicall; // of the stack at hand
	u32 is_past_leaf, is_past_compilation;

	// Of the frame at hand.
	u64 cv, name, package, file, file_bytes, call_site;
	u32 code, line;

	// The search for its call among the ops of its statement.
	u64 cursor, sought_op;
	u32 depth, marks, is_climbing, visited_ops;
};

#define PERL(script) RUNTIME_LAYOUT(perl_layout, script)
#define PERL_WALK(script) RUNTIME_STATE(perl_walk, script)
