// blocks: 3 s in short sleeps, 2 s on a lock and one sleep of 5 s, each in a thread of its own.
// blocks ROUNDS TURNS: two threads hand a byte to and fro, with so many turns of a loop between.
#include "burn.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int there[2], back[2];
static long rounds, turns;

static long microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

KEEP void *short_sleeps(void *unused)
{
	for (long end = microseconds() + 3000000; microseconds() < end;)
		usleep(1000);
	return 0;
}

KEEP void *on_a_lock(void *unused)
{
	pthread_mutex_lock(&lock);
	return 0;
}

KEEP void *long_sleep(void *unused)
{
	sleep(5);
	return 0;
}

KEEP void *relay(void *is_first)
{
	char byte = 0;

	for (long round = 0; round < rounds; round++) {
		if (is_first && write(there[1], &byte, 1) != 1)
			abort();
		if (read(is_first ? back[0] : there[0], &byte, 1) != 1)
			abort();
		for (long turn = 0; turn < turns; turn++)
			__asm__ volatile("");
		if (!is_first && write(back[1], &byte, 1) != 1)
			abort();
	}
	return 0;
}

int main(int count, char **words)
{
	void *(*const parts[])(void *) = { short_sleeps, on_a_lock, long_sleep };
	pthread_t threads[3];

	if (count > 2) {
		rounds = atol(words[1]);
		turns = atol(words[2]);
		if (pipe(there) || pipe(back) || pthread_create(threads, 0, relay, 0))
			return 1;
		relay(threads);
		return 0;
	}
	pthread_mutex_lock(&lock);
	for (int part = 0; part < 3; part++)
		pthread_create(&threads[part], 0, parts[part], 0);
	sleep(2);
	pthread_mutex_unlock(&lock);
	for (int part = 0; part < 3; part++)
		pthread_join(threads[part], 0);
}
