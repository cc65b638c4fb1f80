// spin MILLISECONDS [wait]: main calls a, b and c, and c burns CPU.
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
	if (count > 2)
		meet_test();
	a(atol(arguments[1]));
	return 0;
}
#endif
