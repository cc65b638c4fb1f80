// reloads FIRST SECOND: a thread enters a span through one library, and works on while that is unloaded,
// and while another takes its place. Each stage lasts until a line of input.
#include "burn.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>

#include "../../docs/examples/otel_context.h"

static typeof(otel_enter_span) *enter;
static volatile int stage, reached;

#define WORK(name, number) KEEP static void name(void) { for (reached = number; stage == number;) ; }
WORK(in_first, 0) WORK(unloading, 1) WORK(unloaded, 2) WORK(replaced, 3) WORK(in_second, 4)

static void enter_span(int number)
{
	uint8_t trace_id[16], span_id[8];

	enter(memset(trace_id, 0xa0 + number, sizeof trace_id), memset(span_id, number, sizeof span_id));
}

static void *work(void *unused)
{
	enter_span(1);
	in_first();
	unloading();
	unloaded();
	replaced();
	enter_span(2);
	in_second();
	return 0;
}

static void *load(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);
	typeof(otel_publish_service) *publish = dlsym(library, "otel_publish_service");

	enter = dlsym(library, "otel_enter_span");
	if (publish("shop"))
		exit(1);
	return library;
}

static void go_to(int next)
{
	for (stage = next; reached != next;)
		usleep(1000);
}

int main(int count, char **arguments)
{
	void *library = load(arguments[1]);
	pthread_t worker;

	pthread_create(&worker, 0, work, 0);
	meet_test();
	go_to(1);
	dlclose(library);
	go_to(2);
	getchar();
	load(arguments[2]);
	go_to(3);
	// This thread's span shows when the profiler has found the new library.
	enter_span(3);
	for (struct pollfd input = { .events = POLLIN }; !poll(&input, 1, 0);)
		burn(1);
	getchar();
	go_to(4);
	getchar();
}
