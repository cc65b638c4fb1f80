// Tells user space a process's cgroups. Their paths come from the kernel's own tree, so they are
// whole in any cgroup namespace, and known also for a process that is gone before /proc is read.
#pragma once
#include "base/state.h"

#define MAX_HIERARCHIES 20
#define MAX_CGROUP_DEPTH 24
#define ANNOUNCEMENT_SLOTS 1024

struct announcement {
	u64 key;
	u64 time;
};

struct {
	ARRAY_FIELDS(MAP_ARRAY, struct announcement, ANNOUNCEMENT_SLOTS, 0);
} announcements SECTION(".maps");

#define RECENT_PROCESSES 64

struct recent_process {
	u64 program;
	u64 cgroup_set;
	u64 cgroup_key;
	u64 time;
	u32 has_sent_environment;
	u32 is_forked;
	u64 executable_key;
	u64 family_key;
	u64 stack_start;
	u64 program_start;
};

struct process_scratch {
	struct recent_process recent[RECENT_PROCESSES];
	struct cgroup_path path;
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct process_scratch, SCRATCH_LEVELS, 0);
} process_scratch SECTION(".maps");

INLINE struct process_scratch *this_cpus_processes(void)
{
	return array_entry(&process_scratch, scratch_level());
}

// The place of what this CPU remembers of a process.
INLINE struct recent_process *recent_process(u64 pid)
{
	struct process_scratch *processes = this_cpus_processes();

	OPAQUE(pid);
	return processes ? &processes->recent[pid % RECENT_PROCESSES] : 0;
}

// A set links to one cgroup in each hierarchy: one on a v2 host, a dozen on others.
#define FOR_EACH_CGROUP(link, set)                                                                 \
	struct list_head *head_ = &((struct css_set *)(set))->cgrp_links, *link = KERNEL(head_->next); \
	for (int count_ = 0; count_ < MAX_HIERARCHIES && link && link != head_;                    \
	     count_++, link = KERNEL(link->next))

INLINE struct cgroup *cgroup_of(struct list_head *link)
{
	struct cgrp_cset_link *entry = (void *)link - FIELD_OFFSET(struct cgrp_cset_link, cgrp_link);

	return KERNEL(entry->cgrp);
}

// Appends one cgroup's name to the path that is being built.
GLOBAL int append_cgroup_name(u64 address)
{
	struct process_scratch *processes = this_cpus_processes();
	struct kernfs_node *node = KERNEL(((struct cgroup *)address)->kn);

	if (!processes)
		return 0;

	u64 length = processes->path.length;

	if (length >= CGROUP_PATH_BYTES)
		return 0;

	long added = read_kernel_string(&processes->path.names[length], CGROUP_NAME_BYTES, KERNEL(node->name));

	processes->path.length += added > 0 ? added : 0;
	return 1;
}

// Returns 0 if the ring is full.
GLOBAL int send_cgroup_path(u64 address)
{
	struct scratch *state = this_cpu();
	struct process_scratch *processes = this_cpus_processes();
	struct cgroup *cgroup = (void *)address;

	if (!state || !processes)
		return 0;

	struct cgroup_path *path = &processes->path;

	path->kind = RECORD_CGROUP_PATH;
	path->key = state->header.cgroup_key;
	path->length = 0;
	for (int depth = 0; depth < MAX_CGROUP_DEPTH; depth++) {
		struct cgroup_subsys_state *parent = KERNEL(cgroup->self.parent);

		if (!parent || !append_cgroup_name((u64)cgroup))
			break;
		cgroup = KERNEL(parent->cgroup);
	}

	u64 bytes = __builtin_offsetof(struct cgroup_path, names) + (u64)READ_ONCE(path->length);

	OPAQUE(bytes);
	return bytes <= sizeof *path && !ring_output(&ring, path, bytes, RING_NO_WAKEUP);
}

// The addresses of sets and cgroups are reused, but not their ids.
GLOBAL u64 cgroup_key_of(u64 set)
{
	u64 key = 0;

	FOR_EACH_CGROUP(link, set) {
		struct cgroup *cgroup = cgroup_of(link);
		struct kernfs_node *node = KERNEL(cgroup->kn);

		key += mix(mix((u64)cgroup) ^ KERNEL(node->id));
	}
	return key | 1;
}

// Sends the paths behind the sample's key, unless that was done lately. Returns 0 if the ring is full.
GLOBAL int announce_cgroups(u64 set)
{
	struct scratch *state = this_cpu();

	if (!state)
		return 0;

	struct announcement now = { state->header.cgroup_key, state->header.time };
	struct announcement *last = array_entry(&announcements, (now.key >> 32) % ANNOUNCEMENT_SLOTS);

	if (!last || (last->key == now.key && (s64)(now.time - last->time) < (s64)CGROUP_REFRESH_NANOS))
		return 1;
	FOR_EACH_CGROUP(link, set) {
		if (!send_cgroup_path((u64)cgroup_of(link)))
			return 0;
	}
	*last = now;
	return 1;
}

// Fills in the sample's two keys, mostly from what this CPU remembers of the process.
INLINE struct recent_process *identify(struct scratch *state, struct task_struct *leader)
{
	struct sample_header *header = &state->header;
	u64 set = (u64)KERNEL(leader->cgroups), slot = header->pid;
	u64 program = mix(mix(header->generation.start_time ^ slot << 40) ^ header->generation.exec_count);

	struct recent_process *recent = recent_process(slot);

	if (!recent)
		return 0;
	if (recent->program != program || recent->cgroup_set != set ||
	    header->time - recent->time >= CGROUP_REFRESH_NANOS) {
		header->cgroup_key = cgroup_key_of(set);
		if (!announce_cgroups(set))
			return 0;
		*recent = (struct recent_process){ program, set, header->cgroup_key, header->time };
	}
	header->cgroup_key = recent->cgroup_key;
	header->process_key = mix(program ^ recent->cgroup_key) | 1;
	return recent;
}
