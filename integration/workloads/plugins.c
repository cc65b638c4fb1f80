// plugins MILLISECONDS [LIBRARY FUNCTION]...: burns CPU itself, then in each library in turn.
// Each is closed before the next is opened. Prints where each function was.
#include "burn.h"
#include <dlfcn.h>

KEEP void before_plugins(long milliseconds)
{
	burn(milliseconds);
}

KEEP void even_turn(void (*function)(long), long milliseconds)
{
	function(milliseconds);
	NO_TAIL_CALL();
}

KEEP void odd_turn(void (*function)(long), long milliseconds)
{
	function(milliseconds);
	NO_TAIL_CALL();
}

int main(int count, char **arguments)
{
	long milliseconds = atol(arguments[1]);

	before_plugins(milliseconds);
	for (int turn = 0; 2 * turn + 3 < count; turn++) {
		void *library = dlopen(arguments[2 * turn + 2], RTLD_NOW);
		void *function = dlsym(library, arguments[2 * turn + 3]);

		printf("%p\n", function);
		(turn % 2 ? odd_turn : even_turn)(function, milliseconds);
		dlclose(library);
	}
	return 0;
}
