// A C service that says which span it works for.
#include <time.h>

#include "otel_context.h"

__attribute__((noinline)) static void handle_request(void)
{
	while (clock() < CLOCKS_PER_SEC / 2)
		for (volatile int turn = 0; turn < 100000; turn++)
			;
}

int main(void)
{
	// A real service has these from its tracing library.
	const uint8_t trace_id[16] = { 0x4b, 0xf9, 0x2f, 0x35, 0x77, 0xb3, 0x4d, 0xa6,
				       0xa3, 0xce, 0x92, 0x9d, 0x0e, 0x0e, 0x47, 0x36 };
	const uint8_t span_id[8] = { 0x00, 0xf0, 0x67, 0xaa, 0x0b, 0xa9, 0x02, 0xb7 };

	otel_publish_service("checkout");

	otel_enter_span(trace_id, span_id);
	handle_request();
	otel_leave_span();
}
