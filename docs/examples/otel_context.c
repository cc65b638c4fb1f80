#define _GNU_SOURCE
#include "otel_context.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#ifndef PR_SET_VMA
#define PR_SET_VMA 0x53564d41
#define PR_SET_VMA_ANON_NAME 0
#endif

#define MAX_NAME_BYTES 100

struct process_context {
	char signature[8];
	uint32_t version;
	uint32_t payload_bytes;
	_Atomic uint64_t published_at; // 0 while the rest is being written
	uint8_t *payload;
	uint8_t room[384];
};

struct thread_context {
	uint8_t trace_id[16];
	uint8_t span_id[8];
	volatile uint8_t valid;
	uint8_t trace_flags;
	volatile uint16_t attribute_bytes;
	uint8_t attributes[256]; // each is the index of its key, its length and its text
};

// A profiler finds this by its name.
__thread struct thread_context *volatile otel_thread_ctx_v1;

static __thread struct thread_context record;
static struct process_context *context;
static pid_t publisher;

// The start of a protobuf field that is shorter than 128 bytes.
static uint8_t *put_field(uint8_t *out, int number, size_t length)
{
	*out++ = number << 3 | 2;
	*out++ = length;
	return out;
}

// A KeyValue whose value is text.
static uint8_t *put_pair(uint8_t *out, int number, const char *key, const char *text)
{
	size_t key_length = strlen(key), length = strlen(text);

	out = put_field(out, number, key_length + length + 6);
	out = mempcpy(put_field(out, 1, key_length), key, key_length);
	return mempcpy(put_field(put_field(out, 2, length + 2), 1, length), text, length);
}

// A KeyValue whose value is the list of keys, in the order of `enum otel_key`.
static uint8_t *put_keys(uint8_t *out, int number)
{
	static const char name[] = "threadlocal.attribute_key_map", *const keys[] = { "http.route", "tenant" };
	uint8_t list[64], *end = list;

	for (size_t index = 0; index < sizeof keys / sizeof *keys; index++) {
		size_t length = strlen(keys[index]);

		end = mempcpy(put_field(put_field(end, 1, length + 2), 1, length), keys[index], length);
	}
	out = put_field(out, number, strlen(name) + (end - list) + 6);
	out = mempcpy(put_field(out, 1, strlen(name)), name, strlen(name));
	return mempcpy(put_field(put_field(out, 2, end - list + 2), 5, end - list), list, end - list);
}

static struct process_context *map_context(void)
{
	int file = memfd_create("OTEL_CTX", MFD_CLOEXEC);
	void *page = MAP_FAILED;

	if (file >= 0 && !ftruncate(file, sizeof *context))
		page = mmap(0, sizeof *context, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
	if (file >= 0)
		close(file);
	if (page == MAP_FAILED)
		return 0;
	madvise(page, sizeof *context, MADV_DONTFORK);
	publisher = getpid();
	return page;
}

int otel_publish_service(const char *name)
{
	struct timespec now;

	if (!context || publisher != getpid())
		context = map_context();
	if (!context || strlen(name) > MAX_NAME_BYTES)
		return -1;
	context->published_at = 0;
	atomic_thread_fence(memory_order_seq_cst);

	// Field 1 is the resource. Field 2 announces the thread context.
	uint8_t *end = put_pair(context->room + 2, 1, "service.name", name);

	put_field(context->room, 1, end - context->room - 2);
	end = put_pair(put_keys(end, 2), 2, "threadlocal.schema_version", "tls_v1");
	context->payload = context->room;
	context->payload_bytes = end - context->room;
	context->version = 2;
	memcpy(context->signature, "OTEL_CTX", sizeof context->signature);
	clock_gettime(CLOCK_BOOTTIME, &now);
	context->published_at = now.tv_sec * 1000000000ULL + now.tv_nsec;
	// Some readers watch for this call, so it is made even where it fails.
	prctl(PR_SET_VMA, PR_SET_VMA_ANON_NAME, context, sizeof *context, "OTEL_CTX");
	return 0;
}

// The thread may be sampled between any two instructions, but only by an interrupt of its own CPU.
void otel_enter_span(const uint8_t trace_id[16], const uint8_t span_id[8])
{
	record.valid = 0;
	atomic_signal_fence(memory_order_seq_cst);
	memcpy(record.trace_id, trace_id, sizeof record.trace_id);
	memcpy(record.span_id, span_id, sizeof record.span_id);
	record.attribute_bytes = 0;
	atomic_signal_fence(memory_order_seq_cst);
	record.valid = 1;
	otel_thread_ctx_v1 = &record;
}

int otel_add_attribute(enum otel_key key, const char *value)
{
	size_t used = record.attribute_bytes, length = strlen(value);

	if (used + 2 + length > sizeof record.attributes)
		return -1;
	record.attributes[used] = key;
	record.attributes[used + 1] = length;
	memcpy(record.attributes + used + 2, value, length);
	atomic_signal_fence(memory_order_seq_cst);
	record.attribute_bytes = used + 2 + length;
	return 0;
}

void otel_leave_span(void)
{
	otel_thread_ctx_v1 = 0;
}
