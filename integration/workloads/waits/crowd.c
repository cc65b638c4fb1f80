// As many threads as the argument says, which sleep, and one that spins.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile long sink;

__attribute__((noinline)) void *rest(void *unused)
{
	for (;;)
		sink += sleep(600);
}

__attribute__((noinline)) void spin(void)
{
	for (;;)
		sink++;
}

int main(int count, char **arguments)
{
	pthread_t thread;

	for (int left = atoi(arguments[1]); left; left--)
		if (pthread_create(&thread, 0, rest, 0))
			return 1;
	usleep(50000);
	puts("ready");
	fflush(stdout);
	if (count > 2)
		spin();
	return pause();
}
