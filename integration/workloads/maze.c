// maze: burns CPU for ever, in deep stacks that never repeat.
#include "burn.h"

#define DEPTH 400

static void (*rooms[16])(int);

#define ROOM(number)                                                   \
	static KEEP void room_##number(int depth)                      \
	{                                                              \
		if (depth)                                             \
			rooms[random() % 16](depth - 1);               \
		else                                                   \
			for (long turn = 0; turn < 100000; turn++)     \
				__asm__ volatile("");                  \
		NO_TAIL_CALL();                                        \
	}
#define EACH(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define ENTER(number) rooms[number] = room_##number;

EACH(ROOM)

int main(void)
{
	EACH(ENTER)
	for (;;)
		room_0(DEPTH);
}
