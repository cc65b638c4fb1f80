// A library that keeps a thread of its own busy, as those for DNS or images do.
#include <pthread.h>

void *help(void *unused)
{
	for (volatile int turn = 0;; turn ^= 1)
		;
	return unused;
}

__attribute__((constructor)) static void start_helper(void)
{
	pthread_t thread;

	pthread_create(&thread, 0, help, 0);
}
