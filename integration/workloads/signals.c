// signals [altstack]: burns CPU in a signal handler.
#include "burn.h"
#include <signal.h>
#include <sys/time.h>

static volatile sig_atomic_t is_done;

KEEP void handler(int number)
{
	burn(500);
	is_done = 1;
}

// The loop is the function's first instruction: taking one off its address would name another.
KEEP void interrupted(void)
{
	while (!is_done)
		;
}

int main(int count, char **arguments)
{
	stack_t stack = { .ss_sp = malloc(1 << 16), .ss_size = 1 << 16 };
	struct sigaction action = { .sa_handler = handler, .sa_flags = count > 1 ? SA_ONSTACK : 0 };
	struct itimerval soon = { .it_value.tv_usec = 10000 };

	sigaltstack(&stack, NULL);
	sigaction(SIGVTALRM, &action, NULL);
	setitimer(ITIMER_VIRTUAL, &soon, NULL);
	interrupted();
	return 0;
}
