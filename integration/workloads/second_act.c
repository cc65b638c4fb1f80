// second_act SECONDS: burns CPU in one function, rests for that long, and then burns in another.
#include "burn.h"

KEEP void first_act(void)
{
	burn(200);
}

KEEP void second_act(void)
{
	burn(100);
}

int main(int count, char **arguments)
{
	first_act();
	sleep(atoi(arguments[1]));
	second_act();
	return 0;
}
