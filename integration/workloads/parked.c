// Stays under a stack that it prints first: as a program, or as a plugin with its loader.
// WORD is in the name of one function, and changes nothing else, so two builds have the same addresses.
#include <dlfcn.h>
#include <stdio.h>

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)
#define JOIN(first, second) first##second
#define WORK_OF(word) JOIN(work_, word)
#define WORK WORK_OF(WORD)

#ifdef LOADER
int main(int count, char **arguments)
{
	int (*enter)(void) = dlsym(dlopen(arguments[1], RTLD_NOW), "enter");

	return enter() + 1;
}
#else
static volatile int is_running = 1;

__attribute__((noipa)) static int spin(void)
{
	while (is_running)
		;
	return 0;
}

__attribute__((noipa)) static int WORK(void)
{
	return spin() + 1;
}

__attribute__((noipa)) int enter(void)
{
	puts("stacks\t1\nstack\tmain\tenter\t" TEXT(WORK));
	fflush(stdout);
	return WORK() + 1;
}

#ifndef PLUGIN
int main(void)
{
	return enter() + 1;
}
#endif
#endif
