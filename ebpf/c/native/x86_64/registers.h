// The registers of x86-64, and the kernel's signal frame.
#pragma once
#include "abi/abi.h"

// DWARF numbers.
enum { RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15 };

#define REG_FRAME RBP
// The dynamic linker's lazy-binding trampoline keeps its CFA here across a call.
#define REG_BASE RBX
#define CALLER_SAVED_REGISTERS (1 << RAX | 1 << RDX | 1 << RCX | 1 << RSI | 1 << RDI | 0xf << R8)

// Code may keep data this far below the stack pointer.
#define RED_ZONE_BYTES 128

// From the stack pointer in the signal trampoline to the saved registers.
#define SIGNAL_REGISTERS_OFFSET 40

struct signal_registers {
	u64 r8, r9, r10, r11, r12, r13, r14, r15, di, si, bp, bx, dx, ax, cx, sp, ip;
};

// Fills `to` from any of the kernel's register structs, which all use these field names.
#define LOAD_REGISTERS(to, from)                                                                   \
	do {                                                                                       \
		(to)->value[RAX] = (from)->ax, (to)->value[RDX] = (from)->dx;                      \
		(to)->value[RCX] = (from)->cx, (to)->value[RBX] = (from)->bx;                      \
		(to)->value[RSI] = (from)->si, (to)->value[RDI] = (from)->di;                      \
		(to)->value[RBP] = (from)->bp, (to)->value[RSP] = (from)->sp;                      \
		(to)->value[R8] = (from)->r8, (to)->value[R9] = (from)->r9;                        \
		(to)->value[R10] = (from)->r10, (to)->value[R11] = (from)->r11;                    \
		(to)->value[R12] = (from)->r12, (to)->value[R13] = (from)->r13;                    \
		(to)->value[R14] = (from)->r14, (to)->value[R15] = (from)->r15;                    \
		(to)->pc = (from)->ip, (to)->known = ALL_REGISTERS;                                \
	} while (0)

// The kernel's struct pt_regs. It is ABI, so it needs no relocation.
struct saved_registers {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax;
	u64 ip, cs, flags, sp, ss;
};

#define IN_USER_MODE(saved) (((saved)->cs & 3) == 3)
#define SET_KERNEL_MODE(saved) ((saved)->cs = 0)
#define IS_32_BIT(saved) ((u16)(saved)->cs == 0x23)
#define IN_EXEC_CALL(saved) ((saved)->orig_ax == 59 || (saved)->orig_ax == 322)
#define SYSTEM_CALL(saved) ((saved)->orig_ax)
#define IN_SYSTEM_CALL(address) (KERNEL(((struct saved_registers *)(address))->orig_ax) != -1)

// At the first instruction of a function, and at its last.
#define FIRST_ARGUMENT(saved) ((saved)->di)
#define SECOND_ARGUMENT(saved) ((saved)->si)
#define THIRD_ARGUMENT(saved) ((saved)->dx)
#define FOURTH_ARGUMENT(saved) ((saved)->cx)
#define RETURN_VALUE(saved) ((saved)->ax)

#define THREAD_POINTER_FIELD thread.fsbase
// The C library's record of a thread, whose address is the thread's id, starts at the thread pointer.
#define IS_THREAD_AT(id, thread_pointer) ((id) == (thread_pointer))

#define KERNEL_REGISTERS_BYTES sizeof(struct saved_registers)
#define KERNEL_STACK_BYTES (16 << 10)

#define WITHOUT_SIGNATURE(address) (address)
