// Leaves the frames of .NET on x86-64. Small methods and funclets keep no frame pointer, but all have
// unwind codes in the format of Windows.
#pragma once
#include "runtimes/dotnet/code.h"

enum unwind_operation {
	UNWIND_PUSH,
	UNWIND_ALLOCATE_LARGE,
	UNWIND_ALLOCATE_SMALL,
	UNWIND_SET_FRAME,
	UNWIND_SAVE,
	UNWIND_SAVE_FAR,
	UNWIND_SET_FRAME_LARGE = 11,
};

#define UNWIND_INFO_VERSION 1
#define UNWIND_HEADER_BYTES 4
#define MAX_UNWIND_CODES 32
// As instructions number it.
#define ENCODED_RBP 5
#define MAX_POPS 8
// The stubs that dispatch a call push up to two words, and so do those that bind one.
#define MAX_STUB_PUSHES 2
#define MAX_MANAGED_FRAME_BYTES (16 << 20)

// Undoes the next instruction of the prologue, if that has run. Returns a script_outcome.
GLOBAL int undo_unwind_code(u64 executed_bytes)
{
	struct script_scratch *script = this_script();

	if (!script)
		return SCRIPT_UNREADABLE;

	struct dotnet_walk *walk = DOTNET_WALK(script);
	struct frame_shape shape = walk->shape;

	if (walk->next_code >= script->frame[2])
		return SCRIPT_WHOLE;

	u64 code = COPIED(u64, script->frame, UNWIND_HEADER_BYTES + walk->next_code * sizeof(u16));
	u32 operation = code >> 8 & 15, info = code >> 12 & 15, operand = code >> 16, slots = 1;

	if (operation == UNWIND_PUSH) {
		if (info == ENCODED_RBP)
			shape.frame_slot = shape.return_slot, shape.is_frame_saved = 1;
		shape.return_slot += 8;
	} else if (operation == UNWIND_ALLOCATE_SMALL) {
		shape.return_slot += 8 * info + 8;
	} else if (operation == UNWIND_ALLOCATE_LARGE) {
		shape.return_slot += info ? operand : 8 * (u16)operand;
		slots = 2 + info;
	} else if (operation == UNWIND_SET_FRAME || operation == UNWIND_SET_FRAME_LARGE) {
		slots = operation == UNWIND_SET_FRAME ? 1 : 3;
		shape.return_slot = -16 * (slots == 1 ? script->frame[3] >> 4 : operand);
		shape.is_by_frame_pointer = 1;
	} else if (operation == UNWIND_SAVE || operation == UNWIND_SAVE_FAR) {
		slots = operation == UNWIND_SAVE ? 2 : 3;
		if (info == ENCODED_RBP)
			shape.frame_slot = shape.return_slot + (slots == 2 ? 8 * (u16)operand : operand), shape.is_frame_saved = 1;
	} else {
		return SCRIPT_UNREADABLE;
	}
	if ((u8)code <= executed_bytes)
		walk->shape = shape;
	walk->next_code += slots;
	return SCRIPT_CONTINUE;
}

// Adds the instruction at this address to the shape, if it is a `pop`. Returns its length, 0 for another
// instruction, and -1 if it cannot be read.
GLOBAL int undo_pop(u64 address)
{
	struct script_scratch *script = this_script();
	u16 code;

	if (!script || read_user(&code, sizeof code, address))
		return -1;

	struct frame_shape *shape = &DOTNET_WALK(script)->shape;
	int length = (code & 0xf8) == 0x58 ? 1 : (code & 0xf8ff) == 0x5841 ? 2 : 0;

	if ((u8)code == 0x58 + ENCODED_RBP)
		shape->frame_slot = shape->return_slot, shape->is_frame_saved = 1;
	shape->return_slot += length ? 8 : 0;
	return length;
}

// Whether the instruction is a return or a tail call. The jump of a `switch` goes through a register, without REX.W.
INLINE int leaves_function(struct dotnet_walk *walk, u64 address, u64 code)
{
	u64 prefix = (code & 0xf0) == 0x40 ? (u8)code : 0;

	if ((u8)code == 0xe9)
		return address + 5 + (s32)(code >> 8) - walk->function - 1 >= walk->entry.end - walk->entry.begin - 1;
	code >>= prefix ? 8 : 0;
	return (u8)code == 0xc3 || ((code & 0x38ff) == 0x20ff && (prefix & 8 || (code & 0xc000) != 0xc000));
}

// For the function that was just found. The codes do not describe epilogues, and only those have a `pop`.
GLOBAL int find_frame_shape(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct dotnet_walk *walk = DOTNET_WALK(script);
	u64 address = state->regs.pc, info = walk->base + walk->entry.unwind_info;
	int outcome = SCRIPT_CONTINUE;

	walk->shape = (struct frame_shape){};
	walk->next_code = 0;
	if (is_leaf(&state->regs)) {
		int length = 0;
		u64 code;

		if (read_user(&code, sizeof code, address))
			return 0;
		if (leaves_function(walk, address, code))
			return 1;
		for (int count = 0; count < MAX_POPS && (length = undo_pop(address)) > 0; count++)
			address += (u32)length;
		if (length || walk->shape.return_slot)
			return !length;
	} else {
		address++;
	}
	if (read_user(script->frame, UNWIND_HEADER_BYTES, info) || script->frame[0] % 8 != UNWIND_INFO_VERSION ||
	    copy_up_to(script->frame, FRAME_COPY_BYTES, UNWIND_HEADER_BYTES + script->frame[2] * sizeof(u16), info))
		return 0;
	for (int count = 0; count < MAX_UNWIND_CODES && outcome == SCRIPT_CONTINUE; count++)
		outcome = undo_unwind_code(address - walk->function);
	return outcome == SCRIPT_WHOLE;
}

// Moves the registers to the caller of a frame that has the shape at hand. Returns an outcome.
GLOBAL int leave_managed_frame(void)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return OUTCOME_UNREADABLE_STACK;

	struct frame_shape *shape = &DOTNET_WALK(script)->shape;
	struct registers *regs = &state->regs;
	u64 base = shape->is_by_frame_pointer ? regs->value[REG_FRAME] : regs->value[REG_STACK];
	u64 slot = base + shape->return_slot, address = stack_word(slot);

	if (!address || slot - regs->value[REG_STACK] > MAX_MANAGED_FRAME_BYTES ||
	    (shape->is_by_frame_pointer && !(regs->known & REGISTER_BIT(REG_FRAME))))
		return OUTCOME_UNREADABLE_STACK;
	regs->known &= REGISTER_BIT(REG_STACK) | REGISTER_BIT(REG_FRAME);
	if (shape->is_frame_saved) {
		regs->value[REG_FRAME] = stack_word(base + shape->frame_slot);
		regs->known |= REGISTER_BIT(REG_FRAME);
	}
	regs->value[REG_STACK] = slot + sizeof address;
	regs->pc = address - 1;
	return OUTCOME_CONTINUE;
}

// Whether the bytes before an address are a direct call, or an indirect one with an operand of 1, 2, 3, 5 or 6 bytes.
GLOBAL int follows_call(u64 address)
{
	u64 code = user_word(address - sizeof code);

	return (u8)(code >> 24) == 0xe8 || (code >> 48 & 0x38ff) == 0x10ff || (code >> 40 & 0x38ff) == 0x10ff ||
	       (code >> 32 & 0x38ff) == 0x10ff || (code >> 16 & 0x38ff) == 0x10ff || (code >> 8 & 0x38ff) == 0x10ff;
}

// For a leaf that is in no method. A stub has no unwind codes, and never builds a frame. Some lie outside the range
// map, as the write barrier does, and are told from other generated code by their caller.
INLINE int leave_stub(int is_in_range_map)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	for (int pushes = 0; script && state && pushes <= MAX_STUB_PUSHES; pushes++) {
		u64 address = stack_word(state->regs.value[REG_STACK] + pushes * sizeof address);

		if (!follows_call(address))
			continue;
		DOTNET_WALK(script)->shape = (struct frame_shape){ .return_slot = pushes * sizeof address };
		return (is_in_range_map || find_range_section(address) == CODE_STUB) && leave_managed_frame() == OUTCOME_CONTINUE;
	}
	return 0;
}
