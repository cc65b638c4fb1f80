// The part of abi.h that is about the span that a thread is in.
#pragma once

// In the table store, a trace configuration's key is this and the PID. So it is in the same cache line of
// the directory as the process's mapping list.
#define KEY_TRACES 0xb0000000

enum trace_source { TRACES_THREAD_CONTEXT = 1, TRACES_GO_MAP, TRACES_GO_SLICE };

// Where a thread-local variable is.
struct thread_variable {
	// From the thread pointer or, if there is a module, from the start of its block.
	s64 offset;
	// A thread whose table of blocks is older than this may still list another library's.
	u64 generation;
	u32 module;
	s32 table_at;    // from the thread pointer to the address of that table
	s32 length_at;   // from that address to the highest module that it has room for
	u32 entry_bytes;
	// If it is in a library: a word of that, and its value. Nothing else tells that it has been unloaded.
	u64 witness_at;
	u64 witness;
};

// The variable points to OpenTelemetry's record, or to Go's `g`. All zero, it is Go's register.
struct trace_config {
	struct thread_variable variable;
	u32 id; // never used again, so that user space can refuse what an outdated configuration has found
	u32 source;
	u32 go_current_at; // m.curg
	u32 go_labels_at;  // g.labels
};

// The start of OpenTelemetry's record.
struct thread_context {
	u8 trace_id[16];
	u8 span_id[8];
	u8 valid;
	u8 trace_flags;
	u16 attribute_bytes;
};

// The value of one of Go's labels. Without that label its length is 0.
struct label_text {
	u8 bytes[32];
	u32 length;
};

#define MAX_LABEL_BYTES 2048
// Of a label's key, and of its value.
#define MAX_LABEL_TEXT_BYTES 255

// Precedes the sample with the same `cpu` and `time`, and ends after its labels. Nothing in it has been checked.
struct span_record {
	u16 kind;
	u16 cpu;
	u32 config_id;
	u64 time;
	struct thread_context context;
	struct label_text trace_label;
	struct label_text span_label;
	u32 label_bytes;
	// As OpenTelemetry's record has them or, for Go, keys and values in turn, each after its length.
	u8 labels[MAX_LABEL_BYTES + 2 * (1 + MAX_LABEL_TEXT_BYTES)];
};
