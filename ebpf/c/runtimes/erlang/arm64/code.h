// Reads from generated code where it has its return address and the top of its stack.
#pragma once
#include "scripts/contract.h"

#define BEAM_INSTRUCTION_BYTES 4
// Enough for the code that loads the free variables of a fun.
#define BEAM_LINK_SEARCH_STEPS 32
#define BEAM_RELOAD_SEARCH_STEPS 12
#define BEAM_VENEER_STEPS 5

#define BEAM_RETURN 0xd65f03c0
#define BEAM_PUSH_LINK 0xf81f8e9e // str x30, [x20, -8]!
#define BEAM_JUMP_BY_X14 0xd61f01c0

#define BEAM_IS_JUMP(code) ((code) >> 26 == 0x05)
#define BEAM_IS_CALL(code) ((code) >> 26 == 0x25 || ((code) & 0xfffffc1f) == 0xd63f0000)
#define BEAM_IS_JUMP_BY_REGISTER(code) (((code) & 0xfffffc1f) == 0xd61f0000)
#define BEAM_SETS_X14(code) (((code) & 0x1f80001f) == 0x1280000e)
// `ldr x30, [x20], …` and `ldp …, x30, [x20], …`.
#define BEAM_POPS_LINK(code) (((code) & 0xffe00fff) == 0xf840069e || ((code) & 0xffc07fe0) == 0xa8c07a80)
// `ldr x20, [x21, …]` and `ldp x23, x20, [x21, …]`.
#define BEAM_RELOADS_STACK(code) (((code) & 0xffc003ff) == 0xf94002b4 || ((code) & 0xffc07fff) == 0xa94052b7)

INLINE u32 erlang_instruction(u64 address)
{
	u32 code;

	read_user(&code, sizeof code, address);
	return code;
}

// A function pushes x30 first, and pops it just before it returns or makes a tail call. Says whether this
// instruction lies outside those two.
GLOBAL int is_erlang_return_in_link(u64 address)
{
	for (int step = 0; step < BEAM_LINK_SEARCH_STEPS; step++) {
		u32 code = erlang_instruction(address);

		if (code == BEAM_PUSH_LINK || code == BEAM_RETURN)
			return 1;
		if (BEAM_POPS_LINK(code) || BEAM_IS_CALL(code))
			return 0;
		if (BEAM_IS_JUMP_BY_REGISTER(code)) {
			u64 before = user_word(address - sizeof before);

			return BEAM_POPS_LINK((u32)before) || BEAM_POPS_LINK(before >> 32);
		}
		address += BEAM_IS_JUMP(code) ? (s64)((u64)code << 38) >> 36 : BEAM_INSTRUCTION_BYTES;
	}
	return 0;
}

// Only a call that may look at the Erlang stack saves its top in the process, and it loads that again afterwards.
GLOBAL int reloads_erlang_stack(u64 address)
{
	for (int step = 0; step < BEAM_RELOAD_SEARCH_STEPS; step++, address += BEAM_INSTRUCTION_BYTES) {
		u32 code = erlang_instruction(address);

		if (BEAM_RELOADS_STACK(code))
			return 1;
		if (BEAM_IS_CALL(code) || BEAM_IS_JUMP(code) || BEAM_IS_JUMP_BY_REGISTER(code) || code == BEAM_RETURN)
			break;
	}
	return 0;
}

// A module's last function is followed by jumps to C and to the shared fragments, which its table counts as part of it.
GLOBAL int is_erlang_veneer(u64 address)
{
	for (int step = 0; step < BEAM_VENEER_STEPS; step++, address += BEAM_INSTRUCTION_BYTES) {
		u32 code = erlang_instruction(address);

		if (code == BEAM_JUMP_BY_X14)
			return BEAM_SETS_X14(erlang_instruction(address - BEAM_INSTRUCTION_BYTES));
		if (!BEAM_SETS_X14(code))
			break;
	}
	return 0;
}
