// Does what each line of its input says, and then prints the word. It tells where its probes would be.
#define LIBRARY
#include "calls.c"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>

#define CALLER(name) KEEP static void *name(void *unused) { for (int call = 0; call < 100; call++) counted(); return 0; }
CALLER(in_process) CALLER(in_thread) CALLER(in_child)

static void *obey(void *unused)
{
	char word[64], path[256];
	void *library = 0;
	pthread_t thread;

	while (scanf("%63s", word) == 1 && strcmp(word, "end")) {
		if (!strcmp(word, "call"))
			in_process(0);
		if (!strcmp(word, "thread") && !pthread_create(&thread, 0, in_thread, 0))
			pthread_join(thread, 0);
		if (!strcmp(word, "worker") && !fork())
			_exit(!!in_child(0));
		if (!strcmp(word, "vfork") && !vfork())
			_exit(!!in_child(0));
		wait(0);
		// The child takes over.
		if (!strcmp(word, "fork") && fork())
			exit(wait(0) < 0);
		if (!strcmp(word, "retire") && !pthread_create(&thread, 0, obey, 0))
			pthread_exit(0);
		if (!strcmp(word, "shell") && (scanf(" %255[^\n]", path) != 1 || system(path)))
			exit(1);
		if (!strcmp(word, "load") && scanf("%255s", path) == 1) {
			library = dlopen(path, RTLD_NOW);
			printf("answer_at=%lu\n", (long)dlsym(library, "answer"));
		}
		if (!strcmp(word, "ask"))
			printf("answer=%lx\n", ((long (*)(void))dlsym(library, "answer"))());
		if (!strcmp(word, "unload"))
			dlclose(library);
		printf("pid=%d did %s\n", getpid(), word);
	}
	exit(0);
}

int main(void)
{
	setbuf(stdout, 0);
	printf("pid=%d counted_at=%lu semaphore_at=%lu ready\n", getpid(), (long)counted, (long)&shop_order_semaphore);
	obey(0);
}
