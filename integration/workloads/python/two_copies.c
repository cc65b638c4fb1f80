// two_copies FOLDER LIBRARY LIBRARY: runs each copy of Python in a thread, under a stack that it prints first.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

static char **words;

static void *run_copy(void *number)
{
	void *library = dlopen(words[2 + (long)number], RTLD_NOW | RTLD_LOCAL);
	void (*initialise)(int) = dlsym(library, "Py_InitializeEx");
	int (*run)(const char *) = dlsym(library, "PyRun_SimpleString");
	char script[1024];

	snprintf(script, sizeof script,
		 "import sys, time\nsys.dont_write_bytecode = True\nsys.path.append('%s')\nfrom oracle import probe\n"
		 "def copy_%ld():\n  probe(10**9, lambda: time.sleep(10**6))\ncopy_%ld()\n",
		 words[1], (long)number, (long)number);
	initialise(0);
	run(script);
	return 0;
}

int main(int count, char **arguments)
{
	pthread_t thread;

	words = arguments;
	puts("stacks\t2");
	fflush(stdout);
	pthread_create(&thread, 0, run_copy, (void *)1);
	return run_copy(0) != 0;
}
