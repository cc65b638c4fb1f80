// split MILLISECONDS: 60% of its CPU time in `sixty`, 30% in `thirty`, 10% in a thread's `ten`.
// Prints the CPU time that the kernel accounts, in microseconds.
#include "burn.h"
#include <pthread.h>
#include <sys/resource.h>

static long total;

KEEP void sixty(void)
{
	burn(total * 6 / 10);
}

KEEP void thirty(void)
{
	burn(total * 3 / 10);
}

KEEP void *ten(void *unused)
{
	// Not UTF-8, and cut in the middle of a character.
	pthread_setname_np(pthread_self(), "w\xff\xc3\xa9\xe2\x82");
	burn(total / 10);
	return NULL;
}

int main(int count, char **arguments)
{
	struct rusage usage;
	pthread_t thread;

	total = atol(arguments[1]);
	pthread_create(&thread, NULL, ten, NULL);
	sixty();
	// Sleep must not count.
	usleep(300000);
	thirty();
	pthread_join(thread, NULL);
	getrusage(RUSAGE_SELF, &usage);
	printf("%ld\n", (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000 + usage.ru_utime.tv_usec +
				usage.ru_stime.tv_usec);
	return 0;
}
