// Works inside spans, and does to its contexts what each line of its input says. The first such
// word may be an argument.
#include "burn.h"

#include <poll.h>

#include "../../docs/examples/otel_context.c"

static uint8_t valid = 1;
static uint64_t span = 1, step;

KEEP static void in_span(void)
{
	for (long turn = 0; turn < 20000; turn++)
		__asm__ volatile("");
}

static void obey(const char *word)
{
	if (!strcmp(word, "fork")) {
		// The child works on, and leaves the input to its parent.
		if (!fork()) {
			prctl(PR_SET_NAME, "child");
			for (;;)
				in_span();
		}
		return;
	}
	otel_publish_service(word);
	if (!strcmp(word, "version"))
		context->version = 3;
	if (!strcmp(word, "half-written"))
		context->published_at = 0;
	if (!strcmp(word, "garbled"))
		memset(context->room, 0xff, sizeof context->room);
	if (!strcmp(word, "schema"))
		context->room[context->payload_bytes - 1] = '9';
	valid = !strcmp(word, "record") ? 2 : strcmp(word, "changing") != 0;
	step = !strcmp(word, "restless");
}

int main(int count, char **arguments)
{
	struct pollfd input = { .events = POLLIN };
	char word[64];

	setvbuf(stdin, 0, _IONBF, 0);
	if (count > 1)
		obey(arguments[1]);
	puts("ready");
	fflush(stdout);
	otel_thread_ctx_v1 = &record;
	memset(record.trace_id, 0xa1, sizeof record.trace_id);
	for (;;) {
		if (poll(&input, 1, 0) && scanf("%63s%*c", word) == 1)
			obey(word);
		for (int turn = 0; turn < 100; turn++, span += step) {
			*(volatile uint64_t *)record.span_id = span;
			record.valid = valid;
			in_span();
		}
	}
}
