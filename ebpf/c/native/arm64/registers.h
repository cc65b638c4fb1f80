// The registers of arm64, and the kernel's signal frame.
#pragma once
#include "abi/abi.h"

#define REG_FRAME 29
#define REG_LINK 30
// Code that the BEAM generates keeps the top of its stack there while it calls C.
#define REG_BASE 20

// Go saves the frame pointer below the stack pointer.
#define RED_ZONE_BYTES 16

// From the stack pointer in the signal trampoline to the saved registers.
#define SIGNAL_REGISTERS_OFFSET 312
// And to the frame record, unless the thread has vector registers too large for the usual frame.
#define SIGNAL_FRAME_BYTES 4688

// In the Go runtime's struct g.
#define GOROUTINE_STACK_TOP 8

// The kernel's struct user_pt_regs, with which its struct pt_regs starts.
struct saved_registers {
	u64 x[31], sp, ip, pstate;
};

#define LOAD_REGISTERS(to, from)                                                                   \
	do {                                                                                       \
		_Pragma("unroll") for (int number = 0; number < REG_STACK; number++)               \
			(to)->value[number] = (from)->x[number];                                   \
		(to)->value[REG_STACK] = (from)->sp;                                               \
		(to)->pc = (from)->ip, (to)->known = ALL_REGISTERS;                                \
	} while (0)

#define IN_USER_MODE(saved) (!((saved)->pstate & 0xf))
#define SET_KERNEL_MODE(saved) ((saved)->pstate = 5)
#define IS_32_BIT(saved) ((saved)->pstate & 0x10)
#define IN_EXEC_CALL(saved) ((saved)->x[8] == 221 || (saved)->x[8] == 281)
#define SYSTEM_CALL(saved) ((saved)->x[8])
#define IN_SYSTEM_CALL(address) (KERNEL(((struct pt_regs *)(address))->syscallno) != -1)

// At the first instruction of a function, and at its last.
#define FIRST_ARGUMENT(saved) ((saved)->x[0])
#define SECOND_ARGUMENT(saved) ((saved)->x[1])
#define THIRD_ARGUMENT(saved) ((saved)->x[2])
#define FOURTH_ARGUMENT(saved) ((saved)->x[3])
#define RETURN_VALUE(saved) ((saved)->x[0])

// The kernel notes it when the thread is created and whenever it leaves a CPU.
#define THREAD_POINTER_FIELD thread.uw.tp_value
// The C library's record of a thread, whose address is the thread's id, ends at the thread pointer.
#define IS_THREAD_AT(id, thread_pointer) ((thread_pointer) - (id) - 1 < 4096)

// The rest of struct pt_regs changes from release to release, and a kernel stack is at least a page.
#define KERNEL_REGISTERS_BYTES __builtin_preserve_type_info(*(struct pt_regs *)0, 1)
#define KERNEL_STACK_BYTES (settings.page_bytes > 16 << 10 ? settings.page_bytes : 16 << 10)

// Pointer authentication puts a signature in the upper bits of a saved return address.
#ifdef __bpf__
#define WITHOUT_SIGNATURE(address) ((address) & settings.code_address_mask)
#else
#define WITHOUT_SIGNATURE(address)                                                                 \
	({                                                                                         \
		register u64 link_ __asm__("x30") = (address);                                     \
		/* xpaclri, which does nothing on a CPU without signatures. */                     \
		__asm__("hint #7" : "+r"(link_));                                                  \
		link_;                                                                             \
	})
#endif
