// Every type and constant that the kernel side shares with user space. build.rs turns it into Rust.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;

#include "abi/events.h"
#include "abi/scripts.h"
#include "abi/traces.h"

#define MAX_KERNEL_FRAMES 127
#define MAX_USER_FRAMES 3072
#define MAX_PIDS (1 << 22)

// How a walk, or one step of it, ended.
enum outcome {
	OUTCOME_CONTINUE,
	OUTCOME_WHOLE,
	// The tables lack this code. The stack was copied, for user space to finish the walk.
	OUTCOME_MISS,
	OUTCOME_COPY_BUDGET,
	OUTCOME_TOO_DEEP,
	OUTCOME_NO_UNWIND_INFO,
	OUTCOME_UNSUPPORTED_RULE,
	OUTCOME_UNSUPPORTED_ABI,
	OUTCOME_UNREADABLE_STACK,
	OUTCOME_UNREADABLE_FILE,
	OUTCOME_STACK_SWITCH,
	// The return address is 0: the root of a coroutine, or else a walk gone astray.
	OUTCOME_NULL_RETURN,
	OUTCOME_UNKNOWN_CODE,
	// From a runtime that leaves a frame of its code to the frame pointer.
	OUTCOME_BY_FRAME_POINTER,
};

// ---- Unwind rules ----

#ifdef TARGET_ARM64
#define REGISTER_COUNT 32
#define REG_STACK 31
#else
#define REGISTER_COUNT 16
#define REG_STACK 7
#endif

struct registers {
	u64 value[REGISTER_COUNT]; // by DWARF number
	// An address inside the frame's instruction: for a caller, the return address less one.
	u64 pc;
	u64 known; // a bit for each entry of `value` that holds in this frame
};

// How to find the canonical frame address (CFA): the stack pointer of the caller.
enum rule_kind {
	RULE_END,           // there is no caller to find; `operand` is the outcome
	RULE_OFFSET,        // base + cfa_offset
	RULE_DEREF,         // *(base + cfa_offset) + operand
	RULE_PLT,           // base + cfa_offset, and a word more from byte `operand` of a PLT entry
	RULE_SIGNAL,        // every register is in the kernel's signal frame
	RULE_FRAME_POINTER, // the frame pointer, if it looks like one
	RULE_GO_CALL,       // the stack pointer that Go left behind to call C on arm64, + cfa_offset
	RULE_DEREF_TWICE,   // **(base + cfa_offset) + operand
	RULE_DEREF_INDEXED, // *(stack pointer + 8 * base + cfa_offset) + operand
};

// Where a register of the caller is.
enum place {
	PLACE_UNCHANGED,
	PLACE_LOST,
	PLACE_CFA,           // in memory, `at` bytes from the CFA
	PLACE_FRAME_POINTER, // in memory, `at` bytes from the frame pointer
	PLACE_REGISTER,      // in register number `at`
	PLACE_CFA_BASE,      // in memory, `at` bytes from the CFA less `cfa_offset`; on arm64 only
};

// The registers that a walk carries from frame to frame, beside the stack pointer.
enum tracked { TRACKED_RETURN, TRACKED_FRAME_POINTER, TRACKED_BASE, TRACKED_COUNT };

struct rule {
	s32 cfa_offset;
	s16 at[TRACKED_COUNT];
	u8 place[TRACKED_COUNT];
	u8 kind;
	u8 base;
	s8 operand;
};

// ---- The table store: records of 32-bit words in slabs, found by key through a directory ----

#define SLAB_SHIFT 17
#define SLAB_WORDS (1 << SLAB_SHIFT)
// Lets the verifier see that a struct at any masked position ends inside the slab.
#define SLAB_SLACK_WORDS 16
#define DIRECTORY_BUCKETS 4096
#define DIRECTORY_WAYS 8
// Set in the key of a process's mapping list. Lower keys are chunk numbers; 0 is no key.
#define KEY_PROCESS 0x80000000

// One cache line. An entry is key << 32 | slab << SLAB_SHIFT | word, so one store replaces it.
struct bucket {
	u64 entry[DIRECTORY_WAYS];
};

// A chunk holds the rules for 16 KiB of code: this header, the distinct rules, then the rows.
// A row is the code offset << 16 | the position of its rule. Positions count words from the header.
#define CHUNK_SHIFT 14
#define SPAN_SHIFT 10
#define CHUNK_SPANS (1 << (CHUNK_SHIFT - SPAN_SHIFT))

struct chunk_header {
	// The position of the row in force at the start of each KiB, then of the last row.
	u16 first_row[CHUNK_SPANS + 2];
};

// How the frames of a mapping are unwound. From STEPPER_RUNTIME on, by the walker with that much higher a number.
enum stepper { STEPPER_ROWS, STEPPER_FRAME_POINTER, STEPPER_UNREADABLE, STEPPER_RUNTIME };

struct mapping {
	u64 start;
	u64 end;
	// For rows, (pc + bias) >> CHUNK_SHIFT is the key of the chunk. A runtime has its own use for both.
	u64 bias;
	u32 extent;
	u16 stepper;
	u16 names_config; // then `bias` is the key of a set with one configuration
};

// Tells a program from its successor under the same PID: after exec, or after PID reuse.
struct generation {
	u64 start_time;
	u64 exec_count;
};

#define MAPPING_SEARCH_STEPS 8
#define MAX_MAPPINGS (1 << MAPPING_SEARCH_STEPS)

// Followed by `count` mappings, sorted by address.
struct mapping_list {
	struct generation generation;
	u64 as_of; // the time up to which the list reflects the process's mmap calls
	u64 count;
};

// ---- Records in the ring ----

enum record_kind {
	RECORD_SAMPLE,
	RECORD_STACK_PIECE,
	RECORD_CGROUP_PATH,
	RECORD_SCRIPT_STACK,
	RECORD_DESCRIPTION,
	RECORD_WAKE_UP,
	RECORD_SPAN,
	RECORD_VARIABLE,
	RECORD_GENERATED_SYMBOL,
	RECORD_STACK_POINTERS,
	RECORD_OOM_KILL,
	RECORD_BUCKET,
};

enum sample_flag {
	FLAG_USER_MODE = 1,
	FLAG_KERNEL_THREAD = 2,
	// The process has a whole address space: it is neither inside exec nor late in exit.
	FLAG_HAS_PROGRAM = 4,
	// It was named by its PID, or descends from one that was.
	FLAG_TARGET = 8,
	// Taken from outside the thread, as an interval ends. Its memory is for user space to read.
	FLAG_STILL_BLOCKED = 16,
	// It has no stack, and says that user space may read what the event needs from the process.
	FLAG_ANNOUNCEMENT = 32,
	// With that: the process is ending, and the buckets of its heap have come before.
	FLAG_BUCKETS_SENT = 64,
};

// Followed by the kernel frames, then the user frames, each leaf first. On a miss the
// `struct registers` of the frame that could not be unwound comes last.
struct sample_header {
	u16 kind;
	u16 cpu;
	u16 kernel_frames;
	u16 user_frames;
	u32 pid;
	u32 tid;
	u64 time; // CLOCK_MONOTONIC
	u64 cgroup_key;  // stands for the process's cgroups in all hierarchies
	u64 process_key; // stands for this program, in this process, in those cgroups
	struct generation generation;
	u64 mappings_as_of;
	u8 thread_name[16];
	u32 outcome;
	u32 flags;
	// On a miss in a process that is new to this CPU: where its environment is among the pieces.
	u64 environment_start;
	u64 environment_end;
	u64 thread_pointer;
	u64 program_start; // the first address of its executable's code, rounded down to PROGRAM_ALIGNMENT
	// Walk configurations are sought under the first of these, then the second.
	u64 family_key;
	u64 executable_key;
	struct script_result scripts[MAX_RUNTIMES];
	u32 event;
	u8 block_state;
	u8 sleep_cause;
	u16 switch_count; // of a thread that is still blocked; wraps
	u64 value; // ticks, nanoseconds, bytes or occurrences, with those that were skipped
	// For `alloc` the size of the object, for a level the time of its entries, after buckets their rate,
	// and for a block when it began.
	u64 detail;
	u64 futex; // the one that the thread sleeps on
};

#define PIECE_BYTES 2048

// Precedes the sample with the same `cpu` and `time`.
struct stack_piece {
	u16 kind;
	u16 cpu;
	u32 padding;
	u64 time;
	u64 address;
	u8 bytes[PIECE_BYTES];
};

#define CGROUP_PATH_BYTES 1024
#define CGROUP_NAME_BYTES 256
// A key in use is announced again after at most twice this time.
#define CGROUP_REFRESH_NANOS 20000000000ULL

// One for each hierarchy, before the first sample with this key. The record ends after `length`.
struct cgroup_path {
	u16 kind;
	u16 padding;
	u32 length;
	u64 key;
	u8 names[CGROUP_PATH_BYTES + CGROUP_NAME_BYTES]; // innermost first, each ending in NUL
};

// Starts what is said of a process. For a variable that its program was started with, `NAME=value` follows,
// then a NUL and bytes with no meaning.
struct process_header {
	u32 kind;
	u32 pid;
	u64 time;
};

// Code that the kernel has generated.
struct generated_symbol {
	u32 kind;
	u32 length;
	u64 address;
	u8 name[128]; // ends in NUL
};

#include "abi/losses.h"
#include "abi/memory.h"

// Of `struct bucket`, each entry a process key or a cgroup key. For one event alone, that key
// plus this much for each event up to and including it.
#define EVENT_KEY_STEP 0x100000002ULL
#define EXCLUSION_BUCKETS 1024

// ---- Settings, fixed before the programs are verified ----

struct settings {
	u64 wake_at_bytes;    // wake the reader when the ring is this full
	u64 copy_limit_bytes; // copy no stacks while it is fuller than this
	u64 thin_at_bytes;    // and take fewer samples of probes while it is fuller than this
	u64 lose_at_bytes;    // and none at all, which keeps room for the cgroups of those that are lost
	u64 timed_period;     // the clock's, if our programs may make the kernel skip ticks; else 0
	u64 copy_burst_bytes; // how much of its budget for copies a CPU may save up
	u64 min_process_age;  // in nanoseconds
	u64 code_address_mask;
	u64 page_bytes;
	u64 has_cpu_limit;
	u32 pid_namespace;    // its inode number
	u32 launcher_pid;     // programs that this process starts become targets
	u8 targets_only;
	u8 kernel_stacks;
	u8 user_stacks;
	u8 has_task_pt_regs;
	u8 script_stacks;
	u8 probed_walker; // whose stacks come from probes, if those are there; or 0
	u8 wake_on_exec;
	u8 wants_labels;
	u8 off_cpu_event, await_event, alloc_event, heap_event, resident_event; // or NO_EVENT
	u8 keeps_ended; // whether a process's memory is still wanted once it has exited
	u16 padding;
	u64 live_entries;
	u64 page_stratum_shift; // one page is sampled in each run of 2 to this power
	struct event_settings events[MAX_EVENTS];
};

struct counters {
	u64 taken;
	u64 ring_full;
	u64 excluded;
	u64 skipped_by_every;
	u64 skipped_by_rate_limit;
	u64 skipped_by_cpu_limit;
	u64 run_nanos; // only under a CPU limit
	u64 collisions;
	u64 untracked_blocks;
};
