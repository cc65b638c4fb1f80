// spin MILLISECONDS [wait|stay]: main calls a, b and c, and c burns CPU. It may wait for the test
// first, or stay afterwards.
#include "burn.h"

// Builds differ in this name, so that a test can tell whose symbols were read.
#ifndef LEAF
#define LEAF c
#endif

#ifdef LEAF_IN_LIBRARY
void LEAF(long milliseconds);
#else
KEEP void LEAF(long milliseconds)
{
	burn(milliseconds);
}
#endif

#ifndef LIBRARY
static KEEP void b(long milliseconds)
{
#ifdef UNDEFINED_REGISTER
	// If that holds the return address, the unwind tables make this the outermost frame.
	__asm__ volatile(".cfi_undefined " UNDEFINED_REGISTER);
#endif
	LEAF(milliseconds);
	NO_TAIL_CALL();
}

static KEEP void a(long milliseconds)
{
	b(milliseconds);
	NO_TAIL_CALL();
}

int main(int count, char **arguments)
{
	int stays = count > 2 && !strcmp(arguments[2], "stay");

	if (count > 2 && !stays)
		meet_test();
	a(atol(arguments[1]));
	if (stays && write(STDOUT_FILENO, "\n", 1))
		pause();
	return 0;
}
#endif
