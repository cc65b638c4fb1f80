// Two threads that alternate between known spans: spans MILLISECONDS [LIBRARY...].
// Built with -DDLOPEN, it does so with each library in turn.
// In spanN every byte of the span id is N, and every byte of the trace id is 0xa0 + N.
#include "burn.h"

#include <dlfcn.h>
#include <pthread.h>

#include "../../docs/examples/otel_context.h"

#ifdef DLOPEN
#define FIND(name) dlsym(library, #name)
#else
#define FIND(name) name
#endif

// So that the variable is neither alone in a block, nor in the only one.
__thread char neighbour[37] __attribute__((aligned(64))) = { 1 };

static typeof(otel_enter_span) *enter;
static typeof(otel_leave_span) *leave;
static long milliseconds;

#define WORK(name) KEEP static void name(void) { for (long turn = 0; turn < 400000; turn++) __asm__ volatile(""); }
WORK(span1) WORK(span2) WORK(span3) WORK(span4) WORK(outside)

static void *alternate(void *first)
{
	void (*spans[])(void) = { 0, span1, span2, span3, span4 };
	uint8_t trace_id[16], span_id[8];

	FOR_MILLISECONDS(milliseconds) {
		for (long number = (long)first; number < (long)first + 2; number++) {
			enter(memset(trace_id, 0xa0 + number, sizeof trace_id), memset(span_id, number, sizeof span_id));
			spans[number]();
		}
		leave();
		outside();
	}
	return 0;
}

static void work(void *library, int is_first)
{
	typeof(otel_publish_service) *publish = FIND(otel_publish_service);
	pthread_t other;

	enter = FIND(otel_enter_span);
	leave = FIND(otel_leave_span);
	if (publish("shop"))
		exit(1);
	if (is_first)
		meet_test();
	pthread_create(&other, 0, alternate, (void *)3);
	alternate((void *)1);
	pthread_join(other, 0);
}

int main(int count, char **arguments)
{
	milliseconds = atol(arguments[1]);
#ifdef DLOPEN
	for (int index = 2; index < count; index++) {
		void *library = dlopen(arguments[index], RTLD_NOW);

		work(library, index == 2);
		dlclose(library);
	}
#else
	work(0, 1);
#endif
}
