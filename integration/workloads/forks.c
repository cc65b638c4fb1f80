// forks COUNT MILLISECONDS: children that never exec, one after another.
#include "burn.h"
#include <sys/wait.h>

KEEP void child(long milliseconds)
{
	burn(milliseconds);
}

int main(int count, char **arguments)
{
	for (long left = atol(arguments[1]); left > 0; left--) {
		if (!fork()) {
			child(atol(arguments[2]));
			_exit(0);
		}
		wait(NULL);
	}
	return 0;
}
