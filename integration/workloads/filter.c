// filter MILLISECONDS: loads an eBPF program called `late_filter`, and keeps it running.
// So long that the kernel's loop around it takes next to none of the time.
#define LENGTH 40000
#include "socket_filter.h"

int main(int count, char **arguments)
{
	if (run_named(load_named("late_filter"), atol(arguments[1]))) {
		perror("filter");
		return 1;
	}
}
