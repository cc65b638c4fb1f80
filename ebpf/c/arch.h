// The registers and conventions of the machine that the agent is built for. build.rs names it.
#pragma once
#include "shared.h"

#ifdef TARGET_ARM64
#include "arm64.h"
#else
#include "x86_64.h"
#endif

#define REGISTER_BIT(number) (1ULL << (number))
#define ALL_REGISTERS (REGISTER_BIT(REGISTER_COUNT) - 1)

// Only then is the address exact, and the frame perhaps half built.
#define is_leaf(regs) ((regs)->known == ALL_REGISTERS)
