// The program for the CPU clock alone, without what other events need.
#include "sample/sample.h"

SECTION("perf_event") int on_overflow_0(void *context)
{
	return sample(context, 0, 1, HAS_REGISTERS);
}
