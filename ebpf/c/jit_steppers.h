// HotSpot and V8 are stepped through on x86-64 only. On arm64 user space makes no recipe for them.
#pragma once

#ifdef TARGET_ARM64
#include "jit.h"
#define in_code_cache(layout, address) 0
#define step_over_hotspot() OUTCOME_NO_UNWIND_INFO
#define begin_v8(script, sample) ((void)0)
#define add_v8_frame(anchor) OUTCOME_CONTINUE
#define follow_v8_frames() ((void)0)
#else
#include "hotspot.h"
#include "v8.h"
#endif
