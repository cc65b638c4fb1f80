// Reads the span and the labels of a thread that is not running, and so cannot be changing them.
#pragma once
#include "base/state.h"

// A goroutine may have more, but only these are read.
#define MAX_GO_LABELS 32
#define MAX_GO_BUCKET_SHIFT 3
#define MAX_GO_OVERFLOWS 2

#define GO_THREAD_AT 48 // g.m
#define GO_BUCKET_SLOTS 8
// A lower mark is that of a slot that is empty, or has moved to the new buckets.
#define GO_LEAST_HASH 5
#define GO_IS_SAME_SIZE_GROWTH 8

// Go on arm64 has its running goroutine in a register, and not always in a variable. C code may
// have other uses for the register, and then no labels are found.
#ifdef TARGET_ARM64
#define GOROUTINE_REGISTER(saved) ((saved)->x[28])
#else
#define GOROUTINE_REGISTER(saved) 0
#endif

// Of a string or a slice.
struct go_array {
	u64 address;
	u64 length;
};

struct go_map {
	u64 count;
	u8 flags;
	u8 bucket_shift;
	u64 buckets;
	u64 old_buckets;
};

struct go_bucket {
	u8 hashes[GO_BUCKET_SLOTS];
	struct go_array keys[GO_BUCKET_SLOTS];
	struct go_array values[GO_BUCKET_SLOTS];
	u64 overflow;
};

struct {
	ARRAY_FIELDS(MAP_PERCPU_ARRAY, struct span_record, SCRATCH_LEVELS, 0);
} span_scratch SECTION(".maps");

INLINE struct span_record *this_span(void)
{
	return array_entry(&span_scratch, scratch_level());
}

// 0 in a thread that has yet to use the variables of that library.
INLINE u64 read_thread_variable(const struct thread_variable *variable, u64 thread_pointer)
{
	u64 block = thread_pointer;

	if (variable->witness_at && user_word(variable->witness_at) != variable->witness)
		return 0;
	if (variable->module) {
		u64 table = user_word(thread_pointer + variable->table_at);

		if (user_word(table + variable->length_at) < variable->module || user_word(table) < variable->generation)
			return 0;
		block = user_word(table + (u64)variable->module * variable->entry_bytes);
	}
	return (s64)block > 0 ? user_word(block + variable->offset) : 0;
}

// Returns where the copy of this Go string ends, or 0. A long one is cut.
INLINE u64 copy_label_text(struct span_record *span, u64 position, u64 string)
{
	struct go_array text;

	if (read_user(&text, sizeof text, string))
		return 0;

	u64 length = text.length < MAX_LABEL_TEXT_BYTES ? text.length : MAX_LABEL_TEXT_BYTES;

	OPAQUE(length);
	OPAQUE(position);
	if (length > MAX_LABEL_TEXT_BYTES || position > MAX_LABEL_BYTES + 1 + MAX_LABEL_TEXT_BYTES)
		return 0;
	span->labels[position] = length;
	return read_user(span->labels + position + 1, length, text.address) ? 0 : position + 1 + length;
}

INLINE int copy_go_label(struct span_record *span, u64 key, u64 value)
{
	u64 end = settings.wants_labels && span->label_bytes <= MAX_LABEL_BYTES ? copy_label_text(span, span->label_bytes, key) : 0;

	if (end && (end = copy_label_text(span, end, value)))
		span->label_bytes = end;
	return 0;
}

// Takes the addresses of two Go strings.
GLOBAL int note_go_label(u64 key_address, u64 value_address)
{
	// "trace_id" and "span_id", as little-endian words.
	const u64 trace_key = 0x64695f6563617274, span_key = 0x64695f6e617073;
	struct span_record *span = this_span();
	struct go_array text;
	u64 key = 0;

	read_user(&text, sizeof text, key_address);
	if (text.length == 8)
		read_user(&key, 8, text.address);
	if (text.length == 7)
		read_user(&key, 7, text.address);
	if (!span)
		return 0;
	if (key != (text.length == 8 ? trace_key : span_key))
		return copy_go_label(span, key_address, value_address);

	struct label_text *label = key == trace_key ? &span->trace_label : &span->span_label;

	read_user(&text, sizeof text, value_address);

	u64 length = text.length;

	// A value that is too long, or cannot be read, gets a length that no id has.
	label->length = 1;
	OPAQUE(length);
	if (length <= sizeof label->bytes && !read_user(label->bytes, length, text.address))
		label->length = length;
	return 0;
}

GLOBAL int search_go_bucket(u64 bucket)
{
	u64 hashes = user_word(bucket);

	for (u64 slot = 0; slot < GO_BUCKET_SLOTS; slot++, hashes >>= 8) {
		u64 key = bucket + __builtin_offsetof(struct go_bucket, keys) + slot * sizeof(struct go_array);

		if ((u8)hashes >= GO_LEAST_HASH)
			note_go_label(key, key + GO_BUCKET_SLOTS * sizeof(struct go_array));
	}
	return 0;
}

GLOBAL int search_go_buckets(u64 buckets, u64 count)
{
	for (u64 index = 0; index < 1 << MAX_GO_BUCKET_SHIFT && index < count; index++) {
		u64 bucket = buckets + index * sizeof(struct go_bucket);

		for (int link = 0; link <= MAX_GO_OVERFLOWS && bucket; link++) {
			search_go_bucket(bucket);
			bucket = user_word(bucket + __builtin_offsetof(struct go_bucket, overflow));
		}
	}
	return 0;
}

// Before Go 1.24. A map that has grown may have part of its entries in its old buckets.
GLOBAL int search_go_map(u64 labels)
{
	struct go_map map;

	if (read_user(&map, sizeof map, user_word(labels)) || map.bucket_shift > MAX_GO_BUCKET_SHIFT)
		return 0;

	u64 count = 1 << map.bucket_shift;

	if (map.old_buckets)
		search_go_buckets(map.old_buckets, map.flags & GO_IS_SAME_SIZE_GROWTH ? count : count / 2);
	return search_go_buckets(map.buckets, map.buckets ? count : 0);
}

GLOBAL int search_go_slice(u64 labels)
{
	struct go_array pairs;

	read_user(&pairs, sizeof pairs, labels);
	for (u64 index = 0; index < MAX_GO_LABELS && index < pairs.length; index++) {
		u64 key = pairs.address + index * 2 * sizeof(struct go_array);

		note_go_label(key, key + sizeof(struct go_array));
	}
	return 0;
}

// Returns whether there is anything to send.
INLINE int read_go_labels(u32 source, u64 labels, struct span_record *span)
{
	if (!labels)
		return 0;
	span->trace_label.length = span->span_label.length = 0;
	if (source == TRACES_GO_MAP)
		search_go_map(labels);
	else
		search_go_slice(labels);
	return READ_ONCE(span->span_label.length) || READ_ONCE(span->label_bytes);
}

// Returns whether there is anything to send.
INLINE int read_span(const struct trace_config *config, struct scratch *state, struct span_record *span)
{
	u64 address = config->variable.offset || config->variable.module
			      ? read_thread_variable(&config->variable, state->header.thread_pointer)
			      : GOROUTINE_REGISTER(&state->saved);

	span->config_id = config->id;
	span->label_bytes = 0;
	if (!address)
		return 0;
	if (config->source != TRACES_THREAD_CONTEXT) {
		// On the system stack, and in C, the thread works for another goroutine than the running one.
		u64 thread = user_word(address + GO_THREAD_AT);
		u64 current = thread ? user_word(thread + config->go_current_at) : 0;

		return current && read_go_labels(config->source, user_word(current + config->go_labels_at), span);
	}
	if (read_user(&span->context, sizeof span->context, address))
		return 0;

	u64 bytes = span->context.attribute_bytes < MAX_LABEL_BYTES ? span->context.attribute_bytes : MAX_LABEL_BYTES;

	OPAQUE(bytes);
	if (settings.wants_labels && bytes && bytes <= MAX_LABEL_BYTES &&
	    !read_user(span->labels, bytes, address + sizeof span->context))
		span->label_bytes = bytes;
	return 1;
}
