// The walks compiled for user space: for a thread that is blocked, for generated code after a miss,
// and for the replay tests.
#include <string.h>

#include "abi/abi.h"

#define USER_SPACE_SETTINGS { .copy_burst_bytes = 16 << 20, .script_stacks = 1, .wants_labels = 1 }
#include "sample/spans.h"
#include "sample/user_side.h"

// In walks.rs.
int stacktap_read_process(void *process, void *to, u64 bytes, u64 address);
u64 stacktap_read_stack_word(void *process, u64 address);
void stacktap_take_record(void *process, const void *record, u64 bytes);

// What stands in for the maps that last from one sample to the next. `Maps` in walks.rs is the same.
struct maps {
	struct bucket *directory;
	u64 bucket_count;
	struct slab **slabs;
	u64 slab_count;
	struct bucket *known_keys; // null to have all code described
};

static _Thread_local struct walk {
	void *process;
	const struct maps *maps;
	struct scratch state;
	struct script_scratch script;
	struct script_stack script_stack;
	struct stack_pointers stack_pointers;
	struct stack_piece piece;
	struct rule_cache *rule_cache;
	struct alias alias;
	struct span_record *span;
} *walk;

void *map_lookup(void *map, const void *key)
{
	const struct maps *maps = walk->maps;
	u32 index = *(const u32 *)key;

	if (map == &scratch)
		return &walk->state;
	if (map == &script_scratch)
		return &walk->script;
	if (map == &script_stack)
		return &walk->script_stack;
	if (map == &stack_pointers)
		return &walk->stack_pointers;
	if (map == &rule_cache)
		return walk->rule_cache;
	if (map == &span_scratch)
		return walk->span;
	if (map == &aliases)
		return &walk->alias;
	if (map == &known_keys)
		return maps->known_keys ? &maps->known_keys[index] : 0;
	if (map == &directory)
		return &maps->directory[index % maps->bucket_count];
	if (map == &slabs)
		return index < maps->slab_count ? maps->slabs[index] : 0;
	// A slab is its own map, with one entry.
	return map;
}

u64 monotonic_time(void)
{
	return walk->state.header.time;
}

long read_user(void *to, u32 bytes, u64 address)
{
	if (stacktap_read_process(walk->process, to, bytes, address) == bytes)
		return 0;
	memset(to, 0, bytes);
	return -1;
}

static u64 read_stack_word(struct scratch *state, u64 address)
{
	return stacktap_read_stack_word(walk->process, address);
}

long read_user_string(void *to, u32 bytes, u64 address)
{
	char *end = memchr(to, 0, stacktap_read_process(walk->process, to, bytes, address));

	return end ? end + 1 - (char *)to : -1;
}

long read_kernel(void *to, u32 bytes, const void *address)
{
	memcpy(to, address, bytes);
	return 0;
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

void *ring_reserve(void *ring, u64 bytes, u64 flags)
{
	return bytes == sizeof walk->piece ? &walk->piece : 0;
}

void ring_submit(void *data, u64 flags)
{
	stacktap_take_record(walk->process, data, sizeof walk->piece);
}

void ring_discard(void *data, u64 flags)
{
}

#define BEGIN_WALK(process, maps, sample, registers)                                                \
	struct walk own = { process, maps, .state.header = *(sample), .state.regs = *(registers),   \
			    .state.copy_allowance = settings.copy_burst_bytes };                    \
	walk = &own

// All script frames of a thread that is not running.
void stacktap_walk_scripts(void *process, const struct maps *maps, struct sample_header *header,
			   const struct registers *regs)
{
	BEGIN_WALK(process, maps, header, regs);
	begin_scripts();
	if (own.state.visiting_config != NO_CONFIG)
		follow_frame_pointers();
	finish_scripts();
	walk_own_stacks();
	*header = own.state.header;
}

// Steps through one mapping of generated code, and leaves `regs` at the first frame that its runtime
// does not step over. `header` counts the frames, whose addresses and stack pointers go to `frames`.
int stacktap_unwind_generated(void *process, const struct maps *maps, struct sample_header *header,
			      struct registers *regs, const struct mapping *mapping, u64 frames[MAX_USER_FRAMES][2])
{
	int outcome = OUTCOME_CONTINUE;

	BEGIN_WALK(process, maps, header, regs);
	begin_scripts();
	own.state.mapping = *mapping;
	while (outcome == OUTCOME_CONTINUE && in_mapping(&own.state) && own.state.header.user_frames < MAX_USER_FRAMES) {
		frames[own.state.header.user_frames][0] = own.state.regs.pc;
		frames[own.state.header.user_frames][1] = own.state.regs.value[REG_STACK];
		outcome = unwind_generated_frame(&own.script, &own.state);
		name_yielded_frame(&own.script, &own.state);
		own.state.header.user_frames += outcome != OUTCOME_BY_FRAME_POINTER;
	}
	finish_scripts();
	*header = own.state.header;
	*regs = own.state.regs;
	return outcome;
}

// Says whether a thread that is not running has a span or labels.
int stacktap_read_span(void *process, const struct sample_header *header, const struct registers *regs,
		       const struct trace_config *config, struct span_record *span)
{
	BEGIN_WALK(process, 0, header, regs);
#ifdef TARGET_ARM64
	memcpy(own.state.saved.x, regs->value, sizeof own.state.saved.x);
#endif
	return read_span(config, &own.state, own.span = span);
}

// The same for the labels that a goroutine points to.
int stacktap_read_go_labels(void *process, u32 source, u64 labels, struct span_record *span)
{
	struct walk own = { process, .span = span };

	walk = &own;
	return read_go_labels(source, labels, span);
}

// Sends all that the kernel side sends of a tick in user mode.
void stacktap_take_sample(void *process, const struct maps *maps, const struct sample_header *header,
			  const struct registers *regs, u64 main_stack_top, int is_forked)
{
	struct rule_cache cache = {};

	BEGIN_WALK(process, maps, header, regs);
	own.rule_cache = &cache;
	own.state.main_stack_top = main_stack_top;
	own.state.is_forked = is_forked;
	walk_user_side();
	stacktap_take_record(process, &own.state.header, sample_bytes(&own.state.header));
}
