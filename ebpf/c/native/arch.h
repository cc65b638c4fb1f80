// The registers and conventions of the machine that the agent is built for. build.rs names it.
#pragma once
#include "abi/abi.h"

#ifdef TARGET_ARM64
#include "native/arm64/registers.h"
#else
#include "native/x86_64/registers.h"
#endif

#define REGISTER_BIT(number) (1ULL << (number))
#define ALL_REGISTERS (REGISTER_BIT(REGISTER_COUNT) - 1)

// Only then is the address exact, and the frame perhaps half built.
#define is_leaf(regs) ((regs)->known == ALL_REGISTERS)
