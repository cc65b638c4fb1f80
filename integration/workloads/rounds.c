// rounds: sorts for ever, and writes one byte for each round of about a millisecond.
#include "burn.h"

#define COUNT 10000

static int compare(const void *left, const void *right)
{
	return *(const int *)left - *(const int *)right;
}

static KEEP void rank(int *prices)
{
	for (int order = 0; order < COUNT; order++)
		prices[order] = order * 7919 % 977;
	qsort(prices, COUNT, sizeof *prices, compare);
	NO_TAIL_CALL();
}

int main(void)
{
	static int prices[COUNT];

	do
		rank(prices);
	while (write(STDOUT_FILENO, ".", 1) == 1);
	return 1;
}
