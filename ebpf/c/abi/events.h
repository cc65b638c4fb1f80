// The part of abi.h that is about the events beside the CPU clock.
#pragma once

#define MAX_EVENTS 16
// An interrupt may sample while a probe does, and an NMI while both do.
#define MAX_NESTING 3

enum event_kind {
	EVENT_TICK,
	EVENT_OFF_CPU,
	// A perf counter, which says how many occurrences each of its samples stands for.
	EVENT_COUNTER,
	EVENT_KERNEL_PROBE,
	// From here on, the programs can be preempted.
	EVENT_USER_PROBE,
	// Bytes, which are thinned before their sample is begun.
	EVENT_MEMORY,
};

struct event_settings {
	// One sample stands for at least this many occurrences, bytes, or nanoseconds off a CPU.
	u64 unit;
	// The rate limit: what each sample costs a CPU in time, and how much it may owe. 0 is no limit.
	u64 cost_nanos;
	u64 burst_nanos;
	u64 kind;
};

// Why a thread was off its CPU.
enum block_state { BLOCK_NONE, BLOCK_SLEEPING, BLOCK_WAITING, BLOCK_THROTTLED };

// What a sleeping thread's system call says of the reason.
enum sleep_cause {
	SLEEP_OTHER,
	SLEEP_DISK,
	SLEEP_SOCKET,
	SLEEP_FOR_WORK,
	SLEEP_TIMER,
	SLEEP_CHILD,
	SLEEP_FUTEX,
	SLEEP_LOCK,
};

#define MAX_BLOCKED_THREADS 32768

// Written by user space while the programs run.
struct switches {
	// Every thread that has left a CPU since then is on record. 0 if that is not so.
	u64 blocks_since;
	// The end of the last interval, and of the one for which the blocked threads are being visited.
	u64 booked_until, visiting_for;
	// Blocks are still followed then, until the last visit is over.
	u64 is_stopped;
	u64 reader; // an `enum reader_state`, which both sides write
};

// A reader that dozes comes by seldom, and is woken for news.
enum reader_state { READER_POLLS, READER_HAS_NEWS, READER_DOZES };

// One sample stands for this many, to stay within the CPU limit. Also written by user space.
struct slowdowns {
	u64 of_ticks;
	u64 of_others;
};

// ---- Probes in files ----

// Over all files and processes. Each takes a descriptor, and memory in the kernel.
#define MAX_USER_PROBES 4096
#define PROBE_NEWS_BYTES 65536

struct probed_process {
	// Every call of a script function since then has been seen. 0 if that is not so.
	u64 calls_since;
	u32 pid;
	u32 padding;
};

enum news_kind { NEWS_BORN, NEWS_MOVED, NEWS_THREAD_ENDED };

struct probe_news {
	u32 pid;
	u32 kind;
};

// ---- Script stacks from probes ----

#define MAX_PROBED_FRAMES 256
#define MAX_PROBED_THREADS 1024
#define MAX_PROBE_SITES 1024
// Stands in for the id of a layout, which is odd.
#define PROBED_LAYOUT_ID 2
// A site is known by its offset in a page and by the code that lies this far after it.
#ifdef TARGET_ARM64
#define SITE_CODE_OFFSET 4
#else
#define SITE_CODE_OFFSET 5
#endif

struct probe_argument {
	u16 register_offset; // in the kernel's struct pt_regs
	u16 is_in_memory;
	s32 displacement;
};

struct probe_site {
	struct probe_argument file, name;
};
