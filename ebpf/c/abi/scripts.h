// The part of abi.h that is about script frames. Each runtime declares its layout in its own file.
#pragma once

#define MAX_SCRIPT_FRAMES 1024
// In one process.
#define MAX_RUNTIMES 3

#define MAX_HOPS 3
#define THREAD_PATHS 4
#define LAYOUT_WORDS 96

#define PROGRAM_ALIGNMENT 4096

enum path_kind {
	// From the thread pointer: add a hop, load, repeat.
	PATH_BY_HOPS,
	// To a global variable. The first two hops are the halves of its distance from the sample's
	// `program_start`, which holds for every process of the executable, or of its address.
	PATH_INTO_PROGRAM,
	PATH_TO_ADDRESS,
};

// Leads to the runtime's state for the sampled thread.
struct thread_path {
	s32 hop[MAX_HOPS];
	u16 length;
	u16 kind;
};

enum walk_flag {
	// The runtime has a stack of its own, which is walked after the native one.
	WALK_OWN_STACK = 1,
	// Its frames are the native frames that keep a frame pointer.
	WALK_FRAME_POINTERS = 2,
	// Its frames say where they lie on the native stack.
	WALK_HAS_STACK_ADDRESSES = 4,
	// After a miss its frames can be found only in the live process, so user space should come at once.
	WALK_NEEDS_PROCESS = 8,
};

// All that a walk of one runtime needs. One that holds no address can be tried on any process of an executable.
struct walk_config {
	u32 walker; // the number of its file in runtimes/
	u32 layout_id;
	u32 flags;
	u32 padding;
	struct thread_path paths[THREAD_PATHS];
	u32 layout[LAYOUT_WORDS];
};

// Followed by `count` configurations, one for each runtime of a process.
struct config_set {
	u64 key;
	u64 count;
};

// In the table store, a set's key is this and the low bits of the full key.
#define KEY_CONFIGS 0xc0000000

// How the walk of a runtime's frames ended.
enum script_outcome {
	SCRIPT_NO_THREAD, // no path leads to a state for this thread
	SCRIPT_CONTINUE,
	SCRIPT_WHOLE,
	SCRIPT_TOO_DEEP,
	SCRIPT_UNREADABLE,
	SCRIPT_NO_ROOT, // probes have seen only the later calls
};

// What a sample says of one runtime.
struct script_result {
	u32 layout_id; // of the configuration that was used; 0 if the entry is unused
	u16 outcome;
	u16 flags; // the runtime's own
};

// In a frame's `flags`: it is the outermost frame that one call of an eval loop runs. The other bits are the runtime's.
#define SCRIPT_ENTRY 1

struct script_frame {
	// Stands for one piece of code in one process, never for its successor at the same address.
	// Or for all code with the same names and lines in the forked processes of one family.
	// 0 in a frame that is there only for its flags.
	u64 key;
	u32 position; // in its code, as the runtime counts
	u32 flags;
	// The low half of an address within the native frame that runs it, or 0.
	u32 stack_address;
	u32 padding;
};

// Precedes the sample with the same `cpu` and `time`. Followed by frames, leaf first.
struct script_header {
	u16 kind;
	u16 cpu;
	u32 result; // the index in the sample's `scripts`
	u64 time;
};

// Precedes the sample too. Followed by the low half of the stack pointer of each of its last native frames.
struct stack_pointers_header {
	u16 kind;
	u16 cpu;
	u32 padding;
	u64 time;
};

#define DESCRIPTION_BYTES 8192
#define MAX_RANGE_BYTES 2048
// Of `struct bucket`, each entry the key of code that has been described, or of an executable.
#define KNOWN_KEY_BUCKETS 4096

// Followed by `length` bytes of the process's memory, padded to a whole word.
struct range_header {
	u64 address;
	u64 length;
};

// Precedes the first sample with this key. Followed by `length` bytes of ranges: copies of the memory
// that names the code, as it was at that moment. What `flags` and the last fields mean is the runtime's choice.
struct description_header {
	u16 kind;
	u8 is_from_probes; // then `code` and `owner` are the texts of its name and its file
	u8 flags;
	u32 length;
	u64 key;
	u64 code;
	u64 owner;
	u64 names[2];
};
