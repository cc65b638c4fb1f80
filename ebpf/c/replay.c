// The step function compiled for user space, where it reads a copy of the stack.
#include "shared.h"

struct memory;
// In replay.rs.
int stacktap_read_copy(const struct memory *memory, void *to, u64 bytes, u64 address);
#define read_memory stacktap_read_copy
#include "step.h"

int stacktap_step(const struct memory *memory, struct registers *regs, const struct rule *rule)
{
	return step(memory, regs, rule);
}

u64 stacktap_frame_address(const struct registers *regs, const struct rule *rule)
{
	return frame_address(regs, rule);
}
