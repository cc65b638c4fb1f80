// One step of a native walk. The kernel and user space compile this same source; each
// defines `struct memory` with `read_memory` and `read_word`, which return 0 on success, before including it.
#pragma once
#include "native/arch.h"

#define STEP_INLINE static inline __attribute__((always_inline))

// A frame pointer further than this from the stack pointer is taken for other data.
#define MAX_GUESSED_FRAME_BYTES (1 << 20)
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
#ifdef TARGET_ARM64
	case PLACE_CFA_BASE:
		base -= rule->cfa_offset;
		break;
#endif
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

#ifdef TARGET_ARM64
#include "native/arm64/steps.h"
#else
#include "native/x86_64/steps.h"
#endif

// Replaces `regs` with those of the caller.
STEP_INLINE int step(const struct memory *memory, struct registers *regs, const struct rule *rule)
{
	u64 cfa, return_address = 0, frame = 0, base = 0, known = REGISTER_BIT(REG_STACK);

	if (rule->kind == RULE_END)
		return rule->operand;
	if (rule->kind == RULE_SIGNAL)
		return step_over_signal(memory, regs);
	if (rule->kind == RULE_FRAME_POINTER)
		return step_by_frame_pointer(memory, regs);

#ifdef TARGET_ARM64
	if (!read_register(regs, rule->base, &cfa) && !find_cfa_by_record(regs, rule, &cfa))
		return OUTCOME_UNSUPPORTED_RULE;
	if (rule->kind == RULE_GO_CALL && !find_go_stack(memory, regs, &cfa))
		return OUTCOME_STACK_SWITCH;
#else
	if (!read_register(regs, rule->base, &cfa) && !is_kept_by_callees(regs, rule, cfa))
		return OUTCOME_UNSUPPORTED_RULE;
#endif
	if (rule->kind == RULE_DEREF_INDEXED)
		cfa = regs->value[REG_STACK] + cfa * sizeof cfa;
	cfa += rule->cfa_offset;
	if (rule->kind == RULE_DEREF || rule->kind >= RULE_DEREF_TWICE) {
		u64 stored;

		if (read_memory(memory, &stored, sizeof stored, cfa) ||
		    (rule->kind == RULE_DEREF_TWICE && read_memory(memory, &stored, sizeof stored, stored)))
			return OUTCOME_UNREADABLE_STACK;
		cfa = stored + rule->operand;
	} else if (rule->kind == RULE_PLT && (s8)(regs->pc & 15) >= rule->operand) {
		cfa += sizeof cfa;
	}

	if (!restore(memory, regs, rule, TRACKED_RETURN, 0, cfa, &return_address))
		return OUTCOME_UNREADABLE_STACK;
	return_address = WITHOUT_SIGNATURE(return_address);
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
