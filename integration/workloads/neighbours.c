// neighbours MILLISECONDS: loads eBPF programs called `neighbour` among classic filters, which have no
// names, and waits. Then runs one of the former, and then one of the latter.
#define LENGTH 1000
#define PAIRS 8
#include "socket_filter.h"
#include <linux/filter.h>
#include <sys/socket.h>

// Returns a socket whose packets the filter drops.
static int load_classic(void)
{
	static struct sock_filter code[LENGTH];
	struct sock_fprog filter = { LENGTH, code };
	int pair[2];

	for (int at = 0; at < LENGTH; at++)
		code[at] = (struct sock_filter)BPF_STMT(BPF_ALU | BPF_DIV | BPF_K, 7);
	code[LENGTH - 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0);
	if (socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) || setsockopt(pair[0], SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter))
		return -1;
	return pair[1];
}

KEEP int run_classic(int socket, long milliseconds)
{
	FOR_MILLISECONDS(milliseconds)
	for (int turn = 0; turn < 100; turn++) {
		if (write(socket, "", 1) != 1)
			return 1;
	}
	return 0;
}

int main(int count, char **arguments)
{
	int named, classic;

	for (int pair = 0; pair < PAIRS; pair++) {
		named = load_named("neighbour");
		classic = load_classic();
	}
	meet_test();
	if (run_named(named, atol(arguments[1])) || run_classic(classic, atol(arguments[1]))) {
		perror("neighbours");
		return 1;
	}
}
