// The helpers and kernel fields in use. Field offsets are relocated at load time (CO-RE).
#pragma once
#include "abi/abi.h"

#ifdef __bpf__
#define SECTION(name) __attribute__((section(name), used))
// The verifier checks a global function once, not once per call, so that a loop of a thousand
// calls passes on Linux 5.10. Such a function takes and returns only scalars. Calls nest 8 deep at most.
#define GLOBAL __attribute__((noinline))
#define HELPER(number, type, name, ...) static type (*const name)(__VA_ARGS__) = (void *)number
#else
// In user space, the file that includes this one defines the helpers that it needs.
#define SECTION(name) __attribute__((weak))
#define GLOBAL static __attribute__((unused))
#define HELPER(number, type, name, ...) type name(__VA_ARGS__) __asm__("stacktap_" #name)
#endif
#define INLINE static inline __attribute__((always_inline, unused))
// Stops the compiler from dropping a bound that only the verifier needs.
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
#define READ_ONCE(place) (*(const volatile typeof(place) *)&(place))

struct task_struct;

#define MAP_NUMBER(name, value) int(*name)[value]
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9, MAP_ARRAY_OF_MAPS = 12, MAP_RINGBUF = 27 };
enum { MAP_MMAPABLE = 1 << 10 };
enum { ONLY_IF_NEW = 1 };
enum { RING_NO_WAKEUP = 1, RING_FORCE_WAKEUP = 2 };
enum { RING_BYTES_UNREAD = 0 };

#define ARRAY_FIELDS(map_type, value_type, entries, flags)                                         \
	MAP_NUMBER(type, map_type);                                                                \
	MAP_NUMBER(key_size, sizeof(u32));                                                         \
	MAP_NUMBER(value_size, sizeof(value_type));                                                \
	MAP_NUMBER(max_entries, entries);                                                          \
	MAP_NUMBER(map_flags, flags)

#define HASH_FIELDS(...) TABLE_FIELDS(MAP_HASH, __VA_ARGS__)
#define TABLE_FIELDS(map_type, key_type, value_type, entries)                                      \
	MAP_NUMBER(type, map_type);                                                                \
	MAP_NUMBER(key_size, sizeof(key_type));                                                    \
	MAP_NUMBER(value_size, sizeof(value_type));                                                \
	MAP_NUMBER(max_entries, entries)

HELPER(1, void *, map_lookup, void *map, const void *key);
HELPER(2, long, map_update, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, map_delete, void *map, const void *key);
HELPER(5, u64, monotonic_time, void);
HELPER(7, u32, random_word, void);
HELPER(8, u32, current_cpu, void);
HELPER(16, long, current_comm, void *to, u32 bytes);
HELPER(35, struct task_struct *, current_task, void);
HELPER(67, long, get_stack, void *context, void *to, u32 bytes, u64 flags);
HELPER(112, long, read_user, void *to, u32 bytes, u64 address);
HELPER(113, long, read_kernel, void *to, u32 bytes, const void *address);
HELPER(114, long, read_user_string, void *to, u32 bytes, u64 address);
HELPER(115, long, read_kernel_string, void *to, u32 bytes, const void *address);
HELPER(127, long, seq_write, void *file, const void *data, u32 bytes);
HELPER(130, long, ring_output, void *ring, void *data, u64 bytes, u64 flags);
HELPER(131, void *, ring_reserve, void *ring, u64 bytes, u64 flags);
HELPER(132, void, ring_submit, void *data, u64 flags);
HELPER(133, void, ring_discard, void *data, u64 flags);
HELPER(134, u64, ring_query, void *ring, u64 what);
HELPER(141, long, get_task_stack, struct task_struct *task, void *to, u32 bytes, u64 flags);
HELPER(158, struct task_struct *, current_task_btf, void);
HELPER(175, void *, task_pt_regs, struct task_struct *task);

INLINE void *array_entry(void *map, u32 index)
{
	return map_lookup(map, &index);
}

// A word of the current process, or 0 if it cannot be read.
INLINE u64 user_word(u64 address)
{
	u64 word;

	read_user(&word, sizeof word, address);
	return word;
}

// The value of a kernel field, or zero if it cannot be read.
#define KERNEL(field)                                                                              \
	({                                                                                         \
		typeof(field) value_;                                                              \
		read_kernel(&value_, sizeof value_, &(field));                                     \
		value_;                                                                            \
	})

#define FIELD_OFFSET(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)

// Whether a kernel field of one bit is set.
#define KERNEL_BIT(holder, field)                                                                  \
	({                                                                                         \
		u64 word_;                                                                         \
		read_kernel(&word_, sizeof word_, (void *)(holder) + __builtin_preserve_field_info((holder)->field, 0)); \
		word_ << __builtin_preserve_field_info((holder)->field, 4) >> 63;                  \
	})

#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)

#define PF_EXITING 0x00000004
#define PF_FORKNOEXEC 0x00000040
#define PF_MEMALLOC 0x00000800
#define PF_KTHREAD 0x00200000

#ifdef __bpf__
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
	u16 i_mode;
	unsigned long i_ino;
	s64 i_size;
};

struct file {
	unsigned int f_mode;
	struct inode *f_inode;
	void *private_data;
};

struct sock_common {
	u8 skc_state;
};

struct sock {
	struct sock_common __sk_common;
};

struct socket {
	struct sock *sk;
};

struct wait_queue_entry {
	void *private;
};

struct poll_table_entry {
	struct file *filp;
	struct wait_queue_entry wait;
};

struct poll_wqueues {
	struct task_struct *polling_task;
	int inline_index;
	struct poll_table_entry inline_entries[1];
};

struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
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

struct bpf_ksym {
	unsigned long start, end;
	char name[128];
	struct list_head lnode;
};

struct bpf_prog_aux {
	struct bpf_ksym ksym;
};

struct bpf_prog {
	struct bpf_prog_aux *aux;
};

struct hrtimer {
	s64 _softexpires;
};

struct hw_perf_event {
	struct hrtimer hrtimer;
	u64 interrupts;
};

struct perf_event {
	struct hw_perf_event hw;
};

struct bpf_perf_event_data_kern {
	struct perf_event *event;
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

#ifdef TARGET_ARM64
struct thread_struct {
	struct {
		unsigned long tp_value;
	} uw;
};

struct pt_regs {
	u64 orig_x0;
	s32 syscallno;
};
#else
struct thread_struct {
	unsigned long fsbase;
};
#endif

struct sched_info {
	unsigned long long run_delay;
};

struct rq {
	u64 clock, clock_task;
};

struct cfs_rq {
	struct rq *rq;
	int throttle_count;
	u64 throttled_clock_pelt_time;
};

struct cfs_rq___before_5_19 {
	u64 throttled_clock_task_time;
};

struct sched_entity {
	struct cfs_rq *cfs_rq;
};

struct page {
	void *mapping;
};

struct signal_struct {
	struct {
		int counter;
	} live;
	struct mm_struct *oom_mm;
};

struct task_struct___before_5_14 {
	long state;
};

struct task_struct {
	unsigned int __state;
	u8 on_cpu;
	_Bool throttled;
	unsigned int in_execve : 1, in_iowait : 1;
	char comm[16];
	struct sched_entity se;
	struct sched_info sched_info;
	void *stack;
	unsigned int flags;
	int exit_state;
	int pid;
	struct mm_struct *mm;
	struct signal_struct *signal;
	struct files_struct *files;
	struct task_struct *real_parent;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct css_set *cgroups;
	u64 start_time;
	u64 self_exec_id;
	unsigned long nvcsw, nivcsw;
	struct thread_struct thread;
};

#pragma clang attribute pop
#endif
