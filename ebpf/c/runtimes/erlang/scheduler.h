// The two stacks of a scheduler thread, on x86-64.
//
// Generated code runs on the stack of an Erlang process, and switches to the thread's own to call C. It has one
// frame there, which holds the BEAM's registers, and rbx always points into that.
#pragma once
#include "runtimes/erlang/functions.h"

// Above rbx lie 1,024 registers for terms and as many for floats, and then some padding and the return address.
#define BEAM_REGISTERS_BYTES (2 * 1024 * 8)
#define BEAM_PADDING_BYTES 384
// From the stack pointer with which generated code calls C, to rbx.
#define BEAM_AUXILIARY_BYTES 256
// `mov rsp, rbp` and `mov rsp, [r13 + …]`.
#define BEAM_LEAVES_BY_RBP 0xec8948
#define BEAM_LEAVES_BY_PROCESS 0x658b49
#define BEAM_LEAVE_SEARCHES 8
#define BEAM_CALLEE_SAVED_REGISTERS 6

// Under this the native walk leaves the rbp of generated code for the walk of the Erlang stack.
INLINE u64 erlang_rbp_tag(struct scratch *state)
{
	return hash_pair(state->header.time, state->header.tid) | 1;
}

// The mapping's `bias` is the address to which the scheduler's loop would return. The frame takes two steps, and
// has its rbp for a stack pointer in the second: that is how a walk in user space reports it.
GLOBAL int unwind_erlang(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return OUTCOME_BY_FRAME_POINTER;

	struct registers *regs = &state->regs;
	u64 base = regs->value[RBX], slot = (base + BEAM_REGISTERS_BYTES) | 8, is_first = regs->known & REGISTER_BIT(RBP);
	int pair = 0;

	if (!(regs->known & REGISTER_BIT(RBX)) || (is_first && !is_leaf(regs) && base - regs->value[RSP] > BEAM_AUXILIARY_BYTES))
		return OUTCOME_BY_FRAME_POINTER;
	for (; stack_word(slot) != state->mapping.bias; slot += 16) {
		if (++pair == BEAM_PADDING_BYTES / 16)
			return OUTCOME_BY_FRAME_POINTER;
	}
	if (is_first) {
		*memo_for(script, erlang_rbp_tag(state)) = (struct memo){ erlang_rbp_tag(state), regs->value[RBP] };
		regs->value[RSP] = regs->value[RBP];
		regs->known = REGISTER_BIT(RSP) | REGISTER_BIT(RBX);
		return OUTCOME_CONTINUE;
	}
	// Generated code saves no register. A build that keeps frame pointers has pushed its own just before.
	regs->value[RBP] = stack_word(slot - 8);
	regs->value[RSP] = slot + 8;
	regs->pc = state->mapping.bias - 1;
	regs->known = REGISTER_BIT(RSP) | REGISTER_BIT(RBP);
	return OUTCOME_CONTINUE;
}

// The first instruction in a piece of code that switches back to the Erlang stack. 0 if it has none.
GLOBAL u32 find_erlang_leave(u64 address)
{
	struct script_scratch *script = this_script();

	if (!script || read_user(script->frame, FRAME_COPY_BYTES + 2, address))
		return 0;
	for (int offset = 0; offset < FRAME_COPY_BYTES; offset++) {
		u32 code = COPIED(u32, script->frame, offset) & 0xffffff;

		if (code == BEAM_LEAVES_BY_RBP || code == BEAM_LEAVES_BY_PROCESS)
			return code;
	}
	return 0;
}

// For a native walk that has missed in C. If the function that was called has saved rbp, that is the greatest of
// its first words that point into the process's heap.
GLOBAL u64 guess_erlang_stack(u64 top)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();
	u64 best = 0, slot = top - 16;

	if (!script || !state)
		return 0;
	for (int count = 0; count < BEAM_CALLEE_SAVED_REGISTERS && slot >= state->leaf_stack_pointer; count++, slot -= 8) {
		u64 word = user_word(slot);

		if (word > best && !(word % 8) && in_erlang_heap(ERLANG_WALK(script), word))
			best = word;
	}
	return best ?: state->regs.value[RBP];
}

// While a match specification runs, as for ETS, a dummy is the scheduler's process. Generated code has the true
// one in r13, which the BIF has saved among its first words.
GLOBAL u64 find_matching_process(u64 top)
{
	struct script_scratch *script = this_script();

	for (int count = 0; script && count < BEAM_CALLEE_SAVED_REGISTERS; count++) {
		u64 process = user_word(top - 16 - count * sizeof(u64)), end = user_word(process + ERLANG(script)->process_heap_end);

		if (user_word(end - sizeof(u64)) == ERLANG_WALK(script)->normal_exit)
			return process;
	}
	return 0;
}

// Returns the top of the Erlang stack, or 0, and sets `running`.
INLINE u64 find_erlang_stack(struct script_scratch *script, struct scratch *state, u64 scheduler)
{
	struct erlang_walk *walk = ERLANG_WALK(script);
	u64 stack = state->leaf_stack_pointer, leaf = state->header.kernel_frames, leave = 0;
	u64 saved = user_word(walk->process + ERLANG(script)->process_stack);

	// A dirty scheduler runs only C.
	if ((u32)user_word(scheduler + ERLANG(script)->scheduler_process + sizeof(u64)))
		return saved;
	OPAQUE(leaf);
	walk->running = state->header.user_frames && leaf < MAX_FRAMES ? state->frames[leaf] : state->regs.pc;
	if (in_erlang_heap(walk, stack))
		return stack;

	// The scheduler's first field points to the top of the stack on which C runs.
	u64 top = user_word(scheduler);

	if (stack != top)
		walk->running = user_word(top - sizeof(u64)) - 1;
	// Only a call that may look at the Erlang stack saves its top in the process. Any other keeps it in rbp.
	for (int piece = 0; piece < BEAM_LEAVE_SEARCHES && !leave; piece++)
		leave = find_erlang_leave(walk->running + piece * FRAME_COPY_BYTES);
	if (leave != BEAM_LEAVES_BY_RBP)
		return leave ? saved : 0;

	struct memo *memo = memo_for(script, erlang_rbp_tag(state));

	script->stack_flags = memo->tag == erlang_rbp_tag(state) ? 0 : BEAM_STACK_IS_GUESSED;
	stack = script->stack_flags ? guess_erlang_stack(top) : memo->value;
	return in_erlang_heap(walk, stack) ? stack : 0;
}
