// neighbours MILLISECONDS: loads eBPF programs called `neighbour` among classic filters, which have no
// names, and waits. Then runs one of the former, and then one of the latter.
#include "burn.h"
#include <linux/bpf.h>
#include <linux/filter.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#define LENGTH 1000
#define PAIRS 8

static int load_named(void)
{
	static struct bpf_insn code[LENGTH];

	for (int at = 0; at < LENGTH; at += 2) {
		code[at] = (struct bpf_insn){ .code = BPF_LDX | BPF_MEM | BPF_W, .src_reg = 1 };
		code[at + 1] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MUL | BPF_K, .imm = 3 };
	}
	code[LENGTH - 1] = (struct bpf_insn){ .code = BPF_JMP | BPF_EXIT };

	union bpf_attr load = { .prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = LENGTH,
				.insns = (long)code, .license = (long)"", .prog_name = "neighbour" };

	return syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
}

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

KEEP int run_named(int program, long milliseconds)
{
	char packet[64] = {};
	union bpf_attr run = { .test = { .prog_fd = program, .data_in = (long)packet, .data_size_in = sizeof packet, .repeat = 2000 } };

	FOR_MILLISECONDS(milliseconds)
	if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof run))
		return 1;
	return 0;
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
		named = load_named();
		classic = load_classic();
	}
	meet_test();
	if (run_named(named, atol(arguments[1])) || run_classic(classic, atol(arguments[1]))) {
		perror("neighbours");
		return 1;
	}
}
