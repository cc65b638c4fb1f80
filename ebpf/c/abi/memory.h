// The part of abi.h that is about memory profiles.
#pragma once

#define NO_EVENT 0xff

// ---- The table of sampled memory that is still in use ----

// A block of a heap has its address and its program. A page has the address of its `struct page`, and 0.
struct live_key {
	u64 address;
	u64 program;
};

enum live_state {
	LIVE_IN_USE,
	// The kernel has freed the page of its own accord, so its content may be in another by now.
	LIVE_MOVED,
	// It was in use until its process began to end.
	LIVE_RELEASED_AT_END,
	// Only in a `struct live_record`: the page is not anonymous memory, or not yet.
	LIVE_NOT_ANONYMOUS,
};

struct live_entry {
	u64 time;   // also the `detail` of the sample that has its stack
	u64 weight; // the bytes that it stands for
	u64 object; // the size of a block; for a page, the first of those that were allocated with it
	u64 detail; // where a page that has moved was mapped, or when it was released at the end
	u64 leader; // the process's first task
	struct generation generation;
	u32 pid;
	u16 event;
	u16 state;
};

enum fate { FATE_RUNNING, FATE_EXITED, FATE_REPLACED };

struct live_record {
	struct live_key key;
	struct live_entry entry;
	u64 fate; // of its program
};

#define LIVE_RECORDS_AT_ONCE 512

struct live_board {
	u64 entries;
};

#define MAX_ALLOCATING_THREADS 8192

// ---- Go's own heap profile ----

#define MAX_GO_HEAPS 1024
#define BUCKET_HEAD_WORDS 6
#define MAX_BUCKET_FRAMES 128
#define MAX_BUCKET_COUNTERS 16

// The addresses of two variables of the runtime.
struct go_heap {
	u64 buckets;
	u64 rate;
};

// The record ends where the bucket does.
struct bucket_record {
	struct process_header header;
	u64 address;
	u64 words[BUCKET_HEAD_WORDS + MAX_BUCKET_FRAMES + MAX_BUCKET_COUNTERS];
};
