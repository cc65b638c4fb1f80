// One step of a native walk. The kernel and user space compile this same source; each
// defines `struct memory` with `read_memory` and `read_word`, which return 0 on success, before including it.
#pragma once
#include "shared.h"
#include "x86_64.h"

#define STEP_INLINE static inline __attribute__((always_inline))

// A frame pointer further than this from the stack pointer is taken for other data.
#define MAX_GUESSED_FRAME_BYTES (1 << 20)
#define MAX_YJIT_FRAME_BYTES 192
#define LOWEST_CODE_ADDRESS 4096
#define USER_ADDRESS_BITS 56

STEP_INLINE int read_register(const struct registers *regs, u64 number, u64 *value)
{
	number &= REGISTER_COUNT - 1;
	*value = regs->value[number];
	return (regs->known >> number) & 1;
}

// Finds the caller's value of one tracked register, and says whether it is known.
STEP_INLINE int restore(const struct memory *memory, const struct registers *regs,
			const struct rule *rule, int tracked, u64 number, u64 cfa, u64 *value)
{
	s64 at = rule->at[tracked];
	u64 base = cfa;

	switch (rule->place[tracked]) {
	case PLACE_UNCHANGED:
		return read_register(regs, number, value);
	case PLACE_REGISTER:
		return read_register(regs, at, value);
	case PLACE_FRAME_POINTER:
		if (!read_register(regs, REG_FRAME, &base))
			return 0;
		break;
	case PLACE_CFA:
		break;
	default:
		return 0;
	}
	return !read_word(memory, value, base + at);
}

STEP_INLINE int is_code_address(u64 address)
{
	return address >= LOWEST_CODE_ADDRESS && !(address >> USER_ADDRESS_BITS);
}

STEP_INLINE int step_over_signal(const struct memory *memory, struct registers *regs)
{
	struct signal_registers saved;

	if (read_memory(memory, &saved, sizeof saved, regs->value[REG_STACK] + SIGNAL_REGISTERS_OFFSET))
		return OUTCOME_UNREADABLE_STACK;
	LOAD_REGISTERS(regs, &saved);
	return OUTCOME_CONTINUE;
}

STEP_INLINE int step_by_frame_pointer(const struct memory *memory, struct registers *regs)
{
	u64 frame, link[2];

	if (!read_register(regs, REG_FRAME, &frame) || frame % sizeof frame ||
	    frame - regs->value[REG_STACK] > MAX_GUESSED_FRAME_BYTES ||
	    read_memory(memory, link, sizeof link, frame) || !is_code_address(link[1]))
		return OUTCOME_NO_UNWIND_INFO;
	regs->value[REG_STACK] = frame + sizeof link;
	regs->value[REG_FRAME] = link[0];
	regs->pc = link[1] - 1;
	regs->known = 1 << REG_STACK | 1 << REG_FRAME;
	return OUTCOME_CONTINUE;
}

// YJIT's code has no unwind rules. However many Ruby calls deep it is, it has one native frame: a
// return into the interpreter, three saved registers (rbx last, after two pushes of the frame
// pointer if it keeps one), and what it has pushed around a call. None of those is a code address.
STEP_INLINE int step_over_yjit(const struct memory *memory, struct registers *regs, u64 code, u64 code_bytes)
{
	// The stack is aligned to 16 bytes before a call.
	u64 slot = regs->value[REG_STACK] | 8, word;

	for (int pair = 0; pair < MAX_YJIT_FRAME_BYTES / 16; pair++, slot += 16) {
		if (read_memory(memory, &word, sizeof word, slot))
			break;
		if (word - code >= code_bytes)
			continue;

		int has_frame_pointer = regs->value[REG_FRAME] == slot - 8;
		u64 saved_base = slot - (has_frame_pointer ? 40 : 24);

		if (has_frame_pointer)
			read_memory(memory, &regs->value[REG_FRAME], sizeof word, slot - 8);
		if (saved_base >= regs->value[REG_STACK])
			read_memory(memory, &regs->value[REG_BASE], sizeof word, saved_base);
		regs->value[REG_STACK] = slot + 8;
		regs->pc = word - 1;
		regs->known &= 1 << REG_STACK | 1 << REG_FRAME | 1 << REG_BASE;
		return OUTCOME_CONTINUE;
	}
	return step_by_frame_pointer(memory, regs);
}

// Replaces `regs` with those of the caller.
STEP_INLINE int step(const struct memory *memory, struct registers *regs, const struct rule *rule)
{
	u64 cfa, return_address = 0, frame = 0, base = 0, known = 1 << REG_STACK;

	if (rule->kind == RULE_END)
		return rule->operand;
	if (rule->kind == RULE_SIGNAL)
		return step_over_signal(memory, regs);
	if (rule->kind == RULE_FRAME_POINTER)
		return step_by_frame_pointer(memory, regs);

	if (!read_register(regs, rule->base, &cfa))
		return OUTCOME_UNSUPPORTED_RULE;
	cfa += rule->cfa_offset;
	if (rule->kind == RULE_DEREF) {
		u64 stored;

		if (read_memory(memory, &stored, sizeof stored, cfa))
			return OUTCOME_UNREADABLE_STACK;
		cfa = stored + rule->operand;
	} else if (rule->kind == RULE_PLT && (s8)(regs->pc & 15) >= rule->operand) {
		cfa += sizeof cfa;
	}

	if (!restore(memory, regs, rule, TRACKED_RETURN, 0, cfa, &return_address))
		return OUTCOME_UNREADABLE_STACK;
	if (!is_code_address(return_address))
		return return_address ? OUTCOME_UNREADABLE_STACK : OUTCOME_NULL_RETURN;
	known |= restore(memory, regs, rule, TRACKED_FRAME_POINTER, REG_FRAME, cfa, &frame) << REG_FRAME;
	known |= restore(memory, regs, rule, TRACKED_BASE, REG_BASE, cfa, &base) << REG_BASE;

	regs->value[REG_STACK] = cfa;
	regs->value[REG_FRAME] = frame;
	regs->value[REG_BASE] = base;
	regs->pc = return_address - 1;
	regs->known = known;
	return OUTCOME_CONTINUE;
}

// The address to report for a frame. A signal trampoline is returned to but never made a call,
// so the byte before its return address belongs to other code.
STEP_INLINE u64 frame_address(const struct registers *regs, const struct rule *rule)
{
	return regs->pc + (rule->kind == RULE_SIGNAL && regs->known != ALL_REGISTERS);
}
