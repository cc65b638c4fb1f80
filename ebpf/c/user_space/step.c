// The step function compiled for user space, where it reads a copy of the stack.
#include "abi/abi.h"

struct memory;
// In stack_copy.rs.
int stacktap_read_copy(const struct memory *memory, void *to, u64 bytes, u64 address);
#define read_memory stacktap_read_copy
#define read_word(memory, word, address) read_memory(memory, word, sizeof(u64), address)
#include "native/step.h"

int stacktap_step(const struct memory *memory, struct registers *regs, const struct rule *rule)
{
	return step(memory, regs, rule);
}

u64 stacktap_frame_address(const struct registers *regs, const struct rule *rule)
{
	return frame_address(regs, rule);
}

u64 stacktap_code_address_mask(void)
{
	// The bit above these says that an address is the kernel's.
	return WITHOUT_SIGNATURE((1ULL << 55) - 1);
}
