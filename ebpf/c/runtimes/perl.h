// Walks the contexts of Perl, as its `caller` does.
#pragma once
#include "abi/abi.h"

// Offsets, sizes and constants from scripts/add-perl-layout. What a release lacks is 0.
struct perl_layout {
	// Without threads these are global variables, which count from the first of them.
	u32 interpreter_op, interpreter_cop, interpreter_stack_info, interpreter_main_stack;
	u32 interpreter_save_stack, interpreter_jump;
	u32 info_bytes, info_stack, info_contexts, info_previous, info_top, info_top_frame, info_type;
	u32 info_multicall, jump_previous;
	u32 context_bytes, context_save_index, context_cop, context_return_op;
	u32 sub_cv, sub_old_depth, eval_required_name;
	u32 context_sub, context_format, context_eval, context_substitution, context_defer;
	u32 is_multicall, is_in_pattern, is_repeated_sub, is_eval_block, is_try, saved_op;
	u32 op_bytes, op_next, op_sibling, op_target, op_bits, op_flags, op_first;
	u32 op_type_mask, op_has_sibling, op_has_children, op_nextstate, op_scope, op_entersub, op_leavesub, op_return;
	u32 cop_bytes, cop_line, cop_file, cop_sequence;
	u32 type_glob, type_array, type_hash, type_sub, type_format;
	u32 cv_bytes, cv_stash, cv_glob, cv_flags, cv_is_named, cv_is_lexical;
	u32 glob_name, glob_stash, slots_glob;
	u32 hash_has_extension, hash_last_bucket, hash_extension, extension_name, extension_name_count;
	u32 has_file_globs; // a build without threads
};

// A shared string, or HEK, is a hash, a length, the text, a NUL and flags.
#define PERL_HEK_LENGTH 4
#define PERL_HEK_TEXT 8
#define PERL_HEK_IS_UTF8 1
#define PERL_MAX_TEXT_BYTES 1024
// The low byte of a value's flags is its type.
#define PERL_VALUE_FLAGS 12

enum perl_frame_flag {
	// Of an entry. Its call of the run loop comes from `sort`, a regular expression, `defer` or MULTICALL.
	PERL_FRAME_BLOCK = 2,
	// Of an entry. It is the `eval` that C code has asked for.
	PERL_FRAME_TRAP = 4,
	// It has no key, and stands for a JMPENV at its stack address.
	PERL_FRAME_JUMP = 8,
	PERL_FRAME_TOP_LEVEL = 16,
};

// The `flags` of a description.
enum perl_code { PERL_SUB, PERL_LEXICAL_SUB, PERL_EVAL, PERL_REQUIRE, PERL_TOP_LEVEL };

#ifndef LAYOUT_ONLY
#include "runtimes/perl/contexts.h"
#include "runtimes/perl/names.h"

// Blocks and loops have contexts too. So many are passed in one step.
#define PERL_SKIPPED_CONTEXTS 16

// A frame's position is the line of its statement. Returns 0 if what names it cannot be read.
INLINE int yield_perl_frame(struct script_scratch *script, u32 flags)
{
	struct perl_walk *walk = PERL_WALK(script);
	struct scratch *state = this_cpu();

	if (!state || !load_perl_place())
		return 0;

	// Deep stacks pass through the same calls again and again.
	u64 tag = memo_tag(script, combine(hash_pair(walk->cv + walk->code, walk->file), walk->call_site));
	struct memo *memo = memo_for(script, tag);

	if (memo->tag == tag) {
		add_script_frame(script, memo->value, walk->line, flags);
		return 1;
	}
	if (!find_perl_names())
		return 0;
	script->hash = combine(walk->code, walk->call_site);
	script->is_unshared = 0;
	examine_perl_names();
	if (script->is_unshared)
		return 0;
	script->memo_tag = tag;
	// The key covers all the text that names the code, so forks can share it as it is.
	yield_frame(script, mix(script->hash ^ state->header.family_key) | 1, walk->line, flags);
	return 1;
}

// Says whether the context in `frame` is a frame, and if so notes what code it runs.
INLINE int choose_perl_code(struct script_scratch *script)
{
	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);
	u32 type = script->frame[0] & PERL_CONTEXT_TYPE_MASK;

	walk->cv = 0;
	if (type == layout->context_eval) {
		walk->code = COPIED(u64, script->frame, layout->eval_required_name) ? PERL_REQUIRE : PERL_EVAL;
		return 1;
	}
	// Code in a regular expression enters the sub around it once more.
	if (type != layout->context_format && (type != layout->context_sub || script->frame[0] & layout->is_repeated_sub))
		return 0;
	// Until its first statement and after its last, a sub is at the statement that has called it.
	if (!walk->is_past_leaf && walk->cop == COPIED(u64, script->frame, layout->context_cop) &&
	    (type == layout->context_format || !COPIED(u32, script->frame, layout->sub_old_depth) ||
	     user_word(walk->op + layout->op_next) == COPIED(u64, script->frame, layout->context_return_op)))
		return 0;
	walk->code = PERL_SUB;
	walk->cv = COPIED(u64, script->frame, layout->sub_cv);
	if (walk->cv)
		return 1;

	// The context is not filled yet, or its sub is returning and the statement is still that sub's.
	u32 op = perl_op_type(script, walk->op);

	if (walk->is_past_leaf || op == layout->op_leavesub || op == layout->op_return) {
		walk->cop = COPIED(u64, script->frame, layout->context_cop);
		walk->return_op = 0;
	}
	return 0;
}

// The last JMPENV is part of the interpreter. The others tell the calls of the run loop apart.
INLINE int step_perl_jump(struct script_scratch *script)
{
	struct perl_walk *walk = PERL_WALK(script);

	script->stack_address = walk->jump;
	walk->jump = user_word(walk->jump + PERL(script)->jump_previous);
	if (walk->jump)
		add_script_frame(script, 0, 0, PERL_FRAME_JUMP);
	return SCRIPT_CONTINUE;
}

GLOBAL int step_perl(void)
{
	struct script_scratch *script = this_script();
	int progress = PERL_PASSING;

	if (!script)
		return SCRIPT_UNREADABLE;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	if (walk->jump)
		return step_perl_jump(script);
	for (int count = 0; count < PERL_SKIPPED_CONTEXTS && progress == PERL_PASSING; count++)
		progress = load_perl_context();
	if (progress == PERL_PASSING || progress == PERL_FAULT)
		return progress == PERL_PASSING ? SCRIPT_CONTINUE : SCRIPT_UNREADABLE;
	script->stack_address = 0;
	if (progress == PERL_AT_ROOT) {
		walk->cv = 0;
		walk->code = PERL_TOP_LEVEL;
		// An interpreter that is being destroyed has no statement.
		return !walk->cop || yield_perl_frame(script, PERL_FRAME_TOP_LEVEL) ? SCRIPT_WHOLE : SCRIPT_UNREADABLE;
	}

	u32 flags = perl_entry_flags();

	if (choose_perl_code(script) && yield_perl_frame(script, flags)) {
		walk->cop = COPIED(u64, script->frame, layout->context_cop);
		walk->return_op = COPIED(u64, script->frame, layout->context_return_op);
		walk->is_past_compilation |= !walk->cv && !(script->frame[0] & layout->is_eval_block);
	} else if (walk->cv && walk->is_past_leaf) {
		// Only the top context is counted before it is filled.
		return SCRIPT_UNREADABLE;
	} else if (flags) {
		add_script_frame(script, 0, 0, flags);
	}
	walk->is_past_leaf = 1;
	return SCRIPT_CONTINUE;
}

// `code` is the HEK of the sub's name, and `owner` that of its package. `names` has the text of the file,
// and the line if that is not the frame's position.
GLOBAL int describe_perl(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct perl_walk *walk = PERL_WALK(script);

	script->description.flags = walk->code;
	script->description.code = walk->name;
	script->description.owner = walk->package;
	script->description.names[0] = walk->file;
	script->description.names[1] = find_perl_line();
	return examine_perl_names();
}

// Whether the interpreter runs on this thread is seen later, from where its JMPENVs lie.
GLOBAL int begin_perl(u64 interpreter)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct perl_layout *layout = PERL(script);
	struct perl_walk *walk = PERL_WALK(script);

	if (load_perl_value(script, user_word(interpreter + layout->interpreter_main_stack)) != layout->type_array ||
	    enter_perl_stack(script, user_word(interpreter + layout->interpreter_stack_info)) == PERL_FAULT ||
	    load_perl_value(script, COPIED(u64, script->frame, layout->info_stack)) != layout->type_array)
		return 0;
	walk->op = user_word(interpreter + layout->interpreter_op);
	walk->cop = user_word(interpreter + layout->interpreter_cop);
	walk->save_stack = user_word(interpreter + layout->interpreter_save_stack);
	walk->jump = user_word(interpreter + layout->interpreter_jump);
	walk->stack_pointer = state->leaf_stack_pointer;
	return 1;
}

RUNTIME(perl) = { .begin = begin_perl, .step = step_perl, .describe = describe_perl };
#endif
