// The walk of script stacks compiled for user space, where it reads a thread that is blocked.
#include <string.h>

#include "shared.h"

#define HOST_SETTINGS { .copy_burst_bytes = 16 << 20 }
#include "script_walk.h"

// In scripts.rs.
int stacktap_read_process(void *process, void *to, u64 bytes, u64 address);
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

void stacktap_walk_script(void *process, const struct recipe *recipe, struct sample_header *header, u64 stack_pointer)
{
	struct walk own = { process, .state.header = *header, .script.recipe = *recipe };

	walk = &own;
	walk_script(stack_pointer);
	*header = own.state.header;
}
