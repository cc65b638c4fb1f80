// Publishes OpenTelemetry's process context and thread context, for a program whose SDK does not.
#pragma once
#include <stdint.h>

// Names the service, in up to 100 bytes. Call it again, from one thread at a time, to change the
// name, and in the child after a fork. Returns 0, or -1 on failure.
int otel_publish_service(const char *name);

// From now on, the calling thread works for this span.
void otel_enter_span(const uint8_t trace_id[16], const uint8_t span_id[8]);

enum otel_key { OTEL_ROUTE, OTEL_TENANT };

// Gives the thread's present span the attribute `http.route` or `tenant`. Returns 0, or -1 if there is no room.
int otel_add_attribute(enum otel_key key, const char *value);

void otel_leave_span(void);
