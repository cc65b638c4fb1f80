// frames MILLISECONDS: burns CPU under a frame too large for a short offset, and under generated
// code that has only a frame pointer.
#include "burn.h"
#include <sys/mman.h>

// Builds a frame with room below or above its record, and calls its first argument.
#ifdef __aarch64__
// stp x29, x30, [sp, #-48]!; mov x29, sp; blr x0; ldp x29, x30, [sp], #48; ret
static const unsigned code[] = { 0xa9bd7bfd, 0x910003fd, 0xd63f0000, 0xa8c37bfd, 0xd65f03c0 };
#else
// push %rbp; mov %rsp, %rbp; sub $32, %rsp; call *%rdi; leave; ret
static const unsigned char code[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 32, 0xff, 0xd7, 0xc9, 0xc3 };
#endif

static long milliseconds;

// It calls nothing, so on arm64 its return address stays in a register.
KEEP void leaf(void)
{
	for (long turn = 0; turn < 1000000; turn++)
		__asm__ volatile("");
}

KEEP void called_back(void)
{
	FOR_MILLISECONDS(milliseconds)
	leaf();
}

KEEP __attribute__((optimize("no-omit-frame-pointer"))) void large(void (*generated)(void (*)(void)))
{
	char buffer[100000];

	generated(called_back);
	__asm__ volatile("" ::"r"(buffer) : "memory");
}

int main(int count, char **arguments)
{
	char *page = mmap(NULL, sizeof code, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(page, code, sizeof code);
	__builtin___clear_cache(page, page + sizeof code);
	milliseconds = atol(arguments[1]);
	large((void *)page);
	return 0;
}
