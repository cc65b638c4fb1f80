// Spends its time where unwinding is hardest: prologues, epilogues, the PLT, the vDSO, lazy
// binding (with LD_BIND_NOT) and a realigned stack.
#include "burn.h"
#include <alloca.h>

KEEP void pushes(void)
{
#ifdef __aarch64__
	__asm__ volatile("" ::: "x19", "x20", "x21", "x22", "x29", "x30");
#else
	__asm__ volatile("" ::: "rbx", "rbp", "r12", "r13", "r14", "r15");
#endif
}

KEEP void touch(void *first, void *second)
{
}

KEEP void realigned(long size)
{
	char aligned[64] __attribute__((aligned(64)));

	touch(aligned, alloca(size));
	NO_TAIL_CALL();
}

KEEP void rounds(void)
{
	struct timespec now;

	for (int turn = 0; turn < 1000; turn++) {
		for (int call = 0; call < 10; call++) {
			pushes();
			realigned(32);
			if (labs(call) < 0)
				abort();
		}
		clock_gettime(CLOCK_MONOTONIC, &now);
	}
}

int main(int count, char **arguments)
{
	FOR_MILLISECONDS(atol(arguments[1]))
	rounds();
	return 0;
}
