// Allocates after an exception from the allocator, and where any system call but a few would kill it.
#include <linux/seccomp.h>
#include <malloc.h>
#include <new>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *volatile kept;

__attribute__((noinline)) void keep()
{
	for (int count = 0; count < 1000; count++)
		kept = new char[10000];
}

int main()
{
	// The heap must not have to grow later.
	mallopt(M_TOP_PAD, 64 << 20);
	kept = malloc(120 << 10);
	try {
		volatile size_t too_much = 1L << 60;

		kept = new char[too_much];
	} catch (const std::bad_alloc &) {
	}
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT))
		return 1;
	keep();
	syscall(SYS_exit, write(1, "survived\n", 9) != 9);
}
