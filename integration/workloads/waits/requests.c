// Requests with attributes in their thread context. `/search` has three quarters of the CPU time, and one
// request never ends.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "otel_context.h"

static volatile long sink;

static void enter(const char *route)
{
	otel_enter_span((uint8_t[16]){ 1 }, (uint8_t[8]){ 2 });
	otel_add_attribute(OTEL_ROUTE, route);
	otel_add_attribute(OTEL_TENANT, "acme");
}

__attribute__((noinline)) void burn(void)
{
	for (long round = 0; round < 300000; round++)
		sink++;
}

__attribute__((noinline)) void *hang(void *unused)
{
	enter("/report");
	sink += sleep(600);
	return 0;
}

int main(void)
{
	pthread_t thread;

	if (otel_publish_service("shop") || pthread_create(&thread, 0, hang, 0))
		return 1;
	usleep(20000);
	puts("ready");
	fflush(stdout);
	for (unsigned count = 0;; count++) {
		enter(count % 4 ? "/search" : "/cart");
		burn();
		otel_leave_span();
	}
}
