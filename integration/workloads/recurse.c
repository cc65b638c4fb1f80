// recurse DEPTH MILLISECONDS: burns CPU under DEPTH frames of `descend`.
#include "burn.h"

KEEP void bottom(long milliseconds)
{
	burn(milliseconds);
}

KEEP void descend(long depth, long milliseconds)
{
	if (depth > 1)
		descend(depth - 1, milliseconds);
	else
		bottom(milliseconds);
	NO_TAIL_CALL();
}

int main(int count, char **arguments)
{
	descend(atol(arguments[1]), atol(arguments[2]));
	return 0;
}
