// Steps out of the code of opcache's JIT. The eval loop jumps there, so that code runs in the loop's own frame, and
// has no return address. The walk goes on as if it had been called from within the loop.
#pragma once
#include "scripts/contract.h"

#ifdef TARGET_X86_64
// The stub that leaves a trace saves all registers.
#define PHP_TRACE_EXIT_BYTES 256
// The others are called, and keep the stack aligned. One may call another.
#define PHP_MAX_STUB_BYTES 32

// Whether the eval loop's frame may begin here: it then ends with a return into PHP's code.
INLINE int is_php_loop_frame(struct mapping *mapping, u64 loop, u64 stack)
{
	u64 before = (u64)(mapping->extent >> PHP_JIT_REACH_SHIFT) * PHP_JIT_REACH_UNIT;
	u64 after = (u64)(u16)mapping->extent * PHP_JIT_REACH_UNIT;
	u64 bytes = (mapping->bias >> PHP_JIT_FRAME_SHIFT) * PHP_JIT_FRAME_UNIT;

	return stack_word(stack + bytes - sizeof(u64)) - (loop - before) < before + after;
}

// Takes off the stack what a stub has put there. Returns 0 if the loop's frame is not found.
INLINE int find_php_loop_frame(struct scratch *state, u64 loop)
{
	// That frame is aligned to 16 bytes.
	u64 stack = (state->regs.value[REG_STACK] + 15) & ~15;

	for (u64 bytes = 0; bytes <= PHP_TRACE_EXIT_BYTES; bytes = bytes == PHP_MAX_STUB_BYTES ? PHP_TRACE_EXIT_BYTES : bytes + 16) {
		if (is_php_loop_frame(&state->mapping, loop, stack + bytes)) {
			state->regs.value[REG_STACK] = stack + bytes;
			return 1;
		}
	}
	return 0;
}
#endif

GLOBAL int unwind_php_jit(void)
{
	struct scratch *state = this_cpu();

	if (!state)
		return OUTCOME_BY_FRAME_POINTER;

	struct registers *regs = &state->regs;
	u64 loop = state->mapping.bias & ((1ULL << PHP_JIT_FRAME_SHIFT) - 1);

#ifdef TARGET_ARM64
	// A stub has a frame record of its own. The loop's record gives back the stack pointer, which the JIT has moved.
	u64 caller = WITHOUT_SIGNATURE(stack_word(regs->value[REG_FRAME] + sizeof(u64)));

	if (caller - state->mapping.start < state->mapping.end - state->mapping.start)
		return OUTCOME_BY_FRAME_POINTER;
	regs->known &= REGISTER_BIT(REG_FRAME);
#else
	if (state->mapping.bias != loop && !find_php_loop_frame(state, loop))
		return OUTCOME_NO_UNWIND_INFO;
	regs->known &= REGISTER_BIT(REG_STACK) | REGISTER_BIT(REG_FRAME) | REGISTER_BIT(REG_BASE);
#endif
	regs->pc = loop;
	return OUTCOME_CONTINUE;
}
