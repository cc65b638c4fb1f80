// retitled MILLISECONDS nginx|postgres|wipe [wait]: writes a title over its arguments and environment, then
// burns CPU with two forked workers. nginx keeps the variables in the kernel's list, PostgreSQL in a new one.
#include "burn.h"
#include <sys/wait.h>

static void retitle(char **arguments, const char *style)
{
	char *end = arguments[0], **moved = environ;
	int count = 0, keeps = strcmp(style, "wipe") != 0;

	while (environ[count])
		count++;
	if (!strcmp(style, "postgres"))
		moved = calloc(count + 1, sizeof *moved);
	end = strchr(environ[count - 1], 0);
	for (int index = 0; keeps && index < count; index++)
		moved[index] = strdup(environ[index]);
	environ = keeps ? moved : NULL;
	strncpy(arguments[0], "shop: process", end - arguments[0]);
}

int main(int count, char **arguments)
{
	long milliseconds = atol(arguments[1]);

	retitle(arguments, arguments[2]);
	if (count > 3)
		meet_test();
	for (int worker = 0; worker < 2; worker++) {
		if (!fork()) {
			burn(milliseconds);
			_exit(0);
		}
	}
	while (wait(NULL) > 0)
		;
	burn(milliseconds);
	return 0;
}
