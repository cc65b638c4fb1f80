// calls COUNT [wait]: three in five calls of `counted` come from `often`, the rest from `seldom`.
// With -DLIBRARY, only `counted`.
#include "burn.h"

#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>

__attribute__((section(".probes"))) volatile unsigned short shop_order_semaphore;

// Each call is one system call, and passes one of the probe's two sites.
KEEP void counted(void)
{
	static long calls;

	if (shop_order_semaphore && ++calls % 2)
		STAP_PROBE(shop, order);
	else if (shop_order_semaphore)
		STAP_PROBE1(shop, order, calls);
	getppid();
	NO_TAIL_CALL();
}

#ifndef LIBRARY
KEEP void often(void)
{
	counted();
	NO_TAIL_CALL();
}

KEEP void seldom(void)
{
	counted();
	NO_TAIL_CALL();
}

int main(int count, char **words)
{
	if (count > 2)
		meet_test();
	for (long call = 0, calls = atol(words[1]); call < calls; call++)
		call % 5 < 3 ? often() : seldom();
	while (count > 2) {
		printf("semaphore=%d\n", shop_order_semaphore);
		fflush(stdout);
		if (getchar() == EOF)
			break;
	}
}
#endif
