// bursts: main calls WORK for ever, and leaves most of a CPU to others. Builds differ in that name.
#include "burn.h"

KEEP void WORK(void)
{
	burn(50);
}

int main(void)
{
	for (;;) {
		WORK();
		usleep(500000);
	}
}
