// The two stacks of a scheduler thread, on arm64.
//
// Generated code stays on the thread's own stack. It has one frame there, which holds the BEAM's registers, and x19
// and x29 point to those. A shared fragment may put a frame record just below. The top of the Erlang stack is in x20.
#pragma once
#include "runtimes/erlang/functions.h"

#define BEAM_REG_REGISTERS 19
#define BEAM_REG_STACK REG_BASE
#define BEAM_REGISTERS_ALIGNMENT 64
// There are 1,024 registers for terms and as many for floats, a few others, and then the frame record.
#define BEAM_REGISTERS_BYTES (2 * 1024 * 8)
#define BEAM_PADDING_BYTES 768
#define BEAM_RECORD_BYTES 16
#define BEAM_MAX_C_FRAMES 64
#define BEAM_BIF_FRAME_WORDS 128
// No rule leaves just these known.
#define BEAM_SECOND_STEP (REGISTER_BIT(REG_STACK) | REGISTER_BIT(BEAM_REG_REGISTERS))
// In a link: it counts only if the code that runs is in no function.
#define BEAM_LINK_OF_FRAGMENT 1

// What the native walk leaves for the walk of the Erlang stack, by the index of its memo.
enum erlang_note { BEAM_NOTE_RUNNING, BEAM_NOTE_LINK, BEAM_NOTE_STACK, BEAM_NOTE_STATE, BEAM_NOTES };
enum erlang_state { BEAM_IS_LEAF, BEAM_KEEPS_STACK, BEAM_HAS_SAVED_STACK };

#define ERLANG_NOTE(script, note) ((script)->memos[note].value)

INLINE u64 erlang_note_tag(struct scratch *state)
{
	return hash_pair(state->header.time, state->header.tid) | 1;
}

// By this user space compares a guess with what the native walk has found.
INLINE u32 erlang_digest(u64 link, u64 stack, int has_saved_stack)
{
	return hash_pair(link, has_saved_stack ? 1 : stack) >> (64 - BEAM_DIGEST_BITS) | BEAM_STACK_IS_GUESSED;
}

// `link` is the outermost return address below the registers, or else x30. `stack` is 0 if it is not known.
// Returns the digest.
GLOBAL u32 note_erlang_code(u64 running, u64 link, u64 stack, u64 code_state)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	u64 tag = erlang_note_tag(state);

	script->memos[BEAM_NOTE_RUNNING] = (struct memo){ tag, running };
	script->memos[BEAM_NOTE_LINK] = (struct memo){ tag, link };
	script->memos[BEAM_NOTE_STACK] = (struct memo){ tag, stack };
	script->memos[BEAM_NOTE_STATE] = (struct memo){ tag, code_state };
	return erlang_digest(link, stack, code_state == BEAM_HAS_SAVED_STACK);
}

INLINE u64 erlang_stack_register(struct registers *regs)
{
	return regs->known & REGISTER_BIT(BEAM_REG_STACK) ? regs->value[BEAM_REG_STACK] : 0;
}

INLINE u64 innermost_return(struct registers *regs)
{
	return is_leaf(regs) ? WITHOUT_SIGNATURE(regs->value[REG_LINK]) : regs->pc + 1;
}

// The mapping's `bias` is the address to which the scheduler's loop would return. The frame takes two steps, and
// has digests for a stack pointer in the second: that is how a walk in user space reports them. That walk cannot read
// the code, so it gives one for a call that has saved the stack and one for a call that has not.
GLOBAL int unwind_erlang(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return OUTCOME_BY_FRAME_POINTER;

	struct registers *regs = &state->regs;

	// The record may be the like one that `process_main` has left lower down, so it does not give the stack pointer.
	if (regs->known == BEAM_SECOND_STEP) {
		regs->value[REG_FRAME] = stack_word(regs->value[BEAM_REG_REGISTERS]);
		regs->value[REG_STACK] = regs->value[BEAM_REG_REGISTERS] + BEAM_RECORD_BYTES;
		regs->pc = state->mapping.bias - 1;
		regs->known = REGISTER_BIT(REG_FRAME);
		return OUTCOME_CONTINUE;
	}
	if (!(regs->known & REGISTER_BIT(REG_FRAME)))
		return OUTCOME_BY_FRAME_POINTER;

	u64 base = (regs->value[REG_FRAME] + BEAM_REGISTERS_ALIGNMENT - 1) & -BEAM_REGISTERS_ALIGNMENT;
	u64 record = base + BEAM_REGISTERS_BYTES;

	for (int count = 0; stack_word(record + sizeof(u64)) != state->mapping.bias; record += BEAM_RECORD_BYTES) {
		if (++count == BEAM_PADDING_BYTES / BEAM_RECORD_BYTES)
			return OUTCOME_BY_FRAME_POINTER;
	}

	u64 link = regs->value[REG_FRAME] == base ? innermost_return(regs) : stack_word(base - sizeof(u64));
	u64 code_state = is_leaf(regs) ? BEAM_IS_LEAF : reloads_erlang_stack(regs->pc + 1) ? BEAM_HAS_SAVED_STACK : BEAM_KEEPS_STACK;

	regs->value[REG_STACK] = note_erlang_code(regs->pc, link, erlang_stack_register(regs), code_state) |
				 erlang_digest(link, 0, 1) << BEAM_DIGEST_BITS;
	regs->value[BEAM_REG_REGISTERS] = record;
	regs->known = BEAM_SECOND_STEP;
	return OUTCOME_CONTINUE;
}

// For a native walk that has not come as far as generated code. It follows the frame records, after which compilers
// save x19 and x20. Returns the digest.
GLOBAL u32 guess_erlang_code(u64 base)
{
	struct scratch *state = this_cpu();

	if (!state)
		return 0;

	struct registers *regs = &state->regs;
	u64 frame = regs->value[REG_FRAME], stack = erlang_stack_register(regs), link = innermost_return(regs), inner = link;

	// Of a thread that is blocked, only the stack pointer may be known. It is most likely in a BIF.
	if (!(regs->known & REGISTER_BIT(REG_FRAME)))
		return note_erlang_code(0, stack_word(base - sizeof(u64)), 0, BEAM_HAS_SAVED_STACK);
	if (is_leaf(regs) && regs->value[REG_STACK] == frame && base - frame <= BEAM_RECORD_BYTES)
		return note_erlang_code(regs->pc, frame == base ? link : stack_word(base - sizeof(u64)), stack, BEAM_IS_LEAF);
	for (int count = 0; count < BEAM_MAX_C_FRAMES && frame < base - BEAM_RECORD_BYTES; count++) {
		if (stack_word(frame + BEAM_RECORD_BYTES) == base)
			stack = stack_word(frame + BEAM_RECORD_BYTES + sizeof(u64));
		inner = link = WITHOUT_SIGNATURE(stack_word(frame + sizeof(u64)));
		frame = stack_word(frame);
	}
	if (frame != base)
		link = WITHOUT_SIGNATURE(stack_word(base - sizeof(u64)));
	return note_erlang_code(inner - 1, link, stack,
				reloads_erlang_stack(inner) || reloads_erlang_stack(link) ? BEAM_HAS_SAVED_STACK : BEAM_KEEPS_STACK);
}

INLINE void complete_erlang_notes(struct script_scratch *script, struct scratch *state, u64 base)
{
	u64 tag = erlang_note_tag(state), differences = 0;

	for (int note = 0; note < BEAM_NOTES; note++)
		differences |= script->memos[note].tag ^ tag;
	if (differences)
		script->stack_flags = guess_erlang_code(base);
}

// The process among a BIF's first words whose stack has this top.
GLOBAL u64 find_erlang_process(u64 base, u64 stack)
{
	struct script_scratch *script = this_script();

	for (u64 count = 1; script && stack && count <= BEAM_BIF_FRAME_WORDS; count++) {
		u64 process = stack_word(base - BEAM_RECORD_BYTES - count * sizeof(u64));

		if (user_word(process + ERLANG(script)->process_stack) == stack &&
		    user_word(user_word(process + ERLANG(script)->process_heap_end) - sizeof(u64)) == ERLANG_WALK(script)->normal_exit)
			return process;
	}
	return 0;
}

// While a match specification runs, as for ETS, a dummy is the scheduler's process. The BIF has saved the true one.
INLINE u64 find_matching_process(u64 base)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;
	complete_erlang_notes(script, state, base);
	return find_erlang_process(base, ERLANG_NOTE(script, BEAM_NOTE_STACK));
}

// Returns the top of the Erlang stack, or 0. Sets `running`, and puts the link in `last_return`.
INLINE u64 find_erlang_stack(struct script_scratch *script, struct scratch *state, u64 scheduler)
{
	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 saved = user_word(walk->process + ERLANG(script)->process_stack);

	// A dirty scheduler runs only C.
	if ((u32)user_word(scheduler + ERLANG(script)->scheduler_process + sizeof(u64)))
		return saved;
	// The scheduler's first field points to its registers.
	complete_erlang_notes(script, state, user_word(scheduler));

	u64 stack = ERLANG_NOTE(script, BEAM_NOTE_STACK), code_state = ERLANG_NOTE(script, BEAM_NOTE_STATE);

	// Outside the heap, x20 is about to be loaded: the collector has run, or another process.
	if (code_state == BEAM_HAS_SAVED_STACK || (stack && !in_erlang_heap(walk, stack)))
		stack = saved;
	walk->running = ERLANG_NOTE(script, BEAM_NOTE_RUNNING);
	// A function that has jumped to a fragment has pushed its link already.
	if (ERLANG_NOTE(script, BEAM_NOTE_LINK) != user_word(stack))
		walk->last_return = ERLANG_NOTE(script, BEAM_NOTE_LINK);
	if (code_state != BEAM_IS_LEAF || !is_erlang_return_in_link(walk->running))
		walk->last_return |= BEAM_LINK_OF_FRAGMENT;
	return stack;
}

// In the second step, returns the return address that is not on the Erlang stack, if there is one.
INLINE u64 take_erlang_link(struct erlang_walk *walk, u64 is_first)
{
	u64 link = walk->running;

	walk->running = is_first ? walk->last_return : 0;
	if (is_first) {
		walk->last_return = 0;
		return 0;
	}
	return link & BEAM_LINK_OF_FRAGMENT && walk->module ? 0 : link & ~BEAM_LINK_OF_FRAGMENT;
}
