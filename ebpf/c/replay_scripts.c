// The walks of script stacks compiled for user space: for a thread that is blocked, and for the rest
// of a JVM's stack after a miss.
#include <string.h>

#include "shared.h"

#define HOST_SETTINGS { .copy_burst_bytes = 16 << 20 }
#include "jit_steppers.h"
#include "script_walk.h"

// In scripts.rs.
int stacktap_read_process(void *process, void *to, u64 bytes, u64 address);
u64 stacktap_read_stack_word(void *process, u64 address);
void stacktap_take_record(void *process, const void *record, u64 bytes);

static _Thread_local struct walk {
	void *process;
	struct scratch state;
	struct script_scratch script;
} *walk;

// There is no set of known keys here, so all code is described.
void *map_lookup(void *map, const void *key)
{
	return map == &scratch ? (void *)&walk->state : map == &script_scratch ? &walk->script : 0;
}

u64 monotonic_time(void)
{
	return 0;
}

long read_user(void *to, u32 bytes, u64 address)
{
	if (stacktap_read_process(walk->process, to, bytes, address) == bytes)
		return 0;
	memset(to, 0, bytes);
	return -1;
}

static __attribute__((unused)) u64 stack_word(u64 address)
{
	return stacktap_read_stack_word(walk->process, address);
}

long read_user_string(void *to, u32 bytes, u64 address)
{
	char *end = memchr(to, 0, stacktap_read_process(walk->process, to, bytes, address));

	return end ? end + 1 - (char *)to : -1;
}

u64 ring_query(void *ring, u64 what)
{
	return 0;
}

long ring_output(void *ring, void *data, u64 bytes, u64 flags)
{
	stacktap_take_record(walk->process, data, bytes);
	return 0;
}

void stacktap_walk_script(void *process, const struct recipe *recipe, struct sample_header *header,
			  const struct registers *regs)
{
	struct walk own = { process, .state.header = *header, .state.regs = *regs, .script.recipe = *recipe };

	walk = &own;
	if (recipe->language == LANGUAGE_JAVASCRIPT) {
		begin_v8(&own.script, header);
		follow_v8_frames();
		own.state.header.layout_id = recipe->layout_id;
		send_script_stack(&own.script, &own.state.header, SCRIPT_WHOLE);
	} else {
		walk_script(regs->value[REG_STACK], regs->value[REG_FRAME]);
	}
	*header = own.state.header;
}

// Steps through the code cache, and leaves `regs` at the first frame outside it. Each frame's
// address goes to `addresses`, at the index that `header` counts.
int stacktap_walk_hotspot(void *process, const struct recipe *recipe, struct sample_header *header,
			  struct registers *regs, u64 addresses[MAX_USER_FRAMES])
{
	struct walk own = { process, .state.header = *header, .state.regs = *regs, .script.recipe = *recipe };
	int outcome = OUTCOME_CONTINUE;

	walk = &own;
	begin_script_stack(&own.script, header);
	while (outcome == OUTCOME_CONTINUE && in_code_cache(HOTSPOT(&own.script), own.state.regs.pc) &&
	       own.state.header.user_frames < MAX_USER_FRAMES) {
		addresses[own.state.header.user_frames] = own.state.regs.pc;
		outcome = step_over_hotspot();
		own.state.header.user_frames++;
	}
	send_script_stack(&own.script, &own.state.header, SCRIPT_WHOLE);
	*header = own.state.header;
	*regs = own.state.regs;
	return outcome;
}
