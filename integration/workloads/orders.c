// orders ROUNDS [audit]: a fixed amount of work in a few functions. `audit` repeats 15 rounds in each 100.
#include <stdio.h>

#include "burn.h"

#define ORDERS 2000

static unsigned long prices[ORDERS];

static KEEP void draw(unsigned long state)
{
	for (int order = 0; order < ORDERS; order++)
		prices[order] = (state = state * 6364136223846793005UL + 1) >> 40;
}

static int by_price(const void *a, const void *b)
{
	return (*(const unsigned long *)a > *(const unsigned long *)b) - (*(const unsigned long *)a < *(const unsigned long *)b);
}

static KEEP void rank(void)
{
	qsort(prices, ORDERS, sizeof(*prices), by_price);
	NO_TAIL_CALL();
}

static KEEP void render(void)
{
	static char line[32];

	for (int order = 0; order < ORDERS; order++)
		snprintf(line, sizeof(line), "%lu", prices[order]);
}

static KEEP void serve(long round)
{
	draw(round);
	rank();
	render();
	NO_TAIL_CALL();
}

static KEEP void audit(long round)
{
	serve(-round);
	NO_TAIL_CALL();
}

int main(int count, char **arguments)
{
	for (long round = atol(arguments[1]); round > 0; round--) {
		serve(round);
		if (count > 2 && round % 20 < 3)
			audit(round);
	}
	return 0;
}
