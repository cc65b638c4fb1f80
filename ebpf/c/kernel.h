// The helpers and kernel fields in use. Field offsets are relocated at load time (CO-RE).
#pragma once
#include "shared.h"

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// The verifier checks a global function once, not once per call, so that a loop of a thousand
// calls passes on Linux 5.10. Such a function takes and returns only scalars.
#define GLOBAL __attribute__((noinline))
// Stops the compiler from dropping a bound that only the verifier needs.
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
#define READ_ONCE(place) (*(const volatile typeof(place) *)&(place))

#define MAP_NUMBER(name, value) int(*name)[value]
enum { MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_ARRAY_OF_MAPS = 12, MAP_RINGBUF = 27 };
enum { MAP_MMAPABLE = 1 << 10 };
enum { RING_NO_WAKEUP = 1, RING_FORCE_WAKEUP = 2 };
enum { RING_BYTES_UNREAD = 0 };

#define ARRAY_FIELDS(map_type, value_type, entries, flags)                                         \
	MAP_NUMBER(type, map_type);                                                                \
	MAP_NUMBER(key_size, sizeof(u32));                                                         \
	MAP_NUMBER(value_size, sizeof(value_type));                                                \
	MAP_NUMBER(max_entries, entries);                                                          \
	MAP_NUMBER(map_flags, flags)

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static u64 (*const monotonic_time)(void) = (void *)5;
static u32 (*const current_cpu)(void) = (void *)8;
static long (*const current_comm)(void *to, u32 bytes) = (void *)16;
static struct task_struct *(*const current_task)(void) = (void *)35;
static long (*const get_stack)(void *context, void *to, u32 bytes, u64 flags) = (void *)67;
static long (*const read_user)(void *to, u32 bytes, u64 address) = (void *)112;
static long (*const read_kernel)(void *to, u32 bytes, const void *address) = (void *)113;
static long (*const read_user_string)(void *to, u32 bytes, u64 address) = (void *)114;
static long (*const read_kernel_string)(void *to, u32 bytes, const void *address) = (void *)115;
static long (*const ring_output)(void *ring, void *data, u64 bytes, u64 flags) = (void *)130;
static void *(*const ring_reserve)(void *ring, u64 bytes, u64 flags) = (void *)131;
static void (*const ring_submit)(void *data, u64 flags) = (void *)132;
static void (*const ring_discard)(void *data, u64 flags) = (void *)133;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;
static struct task_struct *(*const current_task_btf)(void) = (void *)158;
static void *(*const task_pt_regs)(struct task_struct *task) = (void *)175;

INLINE void *array_entry(void *map, u32 index)
{
	return map_lookup(map, &index);
}

// The value of a kernel field, or zero if it cannot be read.
#define KERNEL(field)                                                                              \
	({                                                                                         \
		typeof(field) value_;                                                              \
		read_kernel(&value_, sizeof value_, &(field));                                     \
		value_;                                                                            \
	})

#define FIELD_OFFSET(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)

#define PF_KTHREAD 0x00200000

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
	unsigned int inum;
};

struct pid_namespace {
	struct ns_common ns;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	unsigned int level;
	struct upid numbers[1];
};

struct inode {
	unsigned long i_ino;
	s64 i_size;
};

struct file {
	struct inode *f_inode;
};

struct mm_struct {
	struct file *exe_file;
	unsigned long start_code;
	unsigned long start_brk;
	unsigned long brk;
	unsigned long start_stack;
	unsigned long env_start;
	unsigned long env_end;
};

struct list_head {
	struct list_head *next;
};

struct kernfs_node {
	const char *name;
	u64 id;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};

struct css_set {
	struct list_head cgrp_links;
};

struct cgrp_cset_link {
	struct cgroup *cgrp;
	struct list_head cgrp_link;
};

struct thread_struct {
	unsigned long fsbase;
};

struct task_struct {
	void *stack;
	unsigned int flags;
	struct mm_struct *mm;
	struct task_struct *real_parent;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct css_set *cgroups;
	u64 start_time;
	u64 self_exec_id;
	struct thread_struct thread;
};

#pragma clang attribute pop
