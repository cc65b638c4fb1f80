// filter MILLISECONDS: loads an eBPF program called `late_filter`, and keeps it running.
#include "burn.h"
#include <linux/bpf.h>
#include <sys/syscall.h>

#define LENGTH 2000

int main(int count, char **arguments)
{
	static struct bpf_insn code[LENGTH];
	char packet[64] = {};

	// A load, and a multiplication of what was loaded: nothing here can be worked out ahead.
	for (int at = 0; at < LENGTH; at += 2) {
		code[at] = (struct bpf_insn){ .code = BPF_LDX | BPF_MEM | BPF_W, .src_reg = 1 };
		code[at + 1] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MUL | BPF_K, .imm = 3 };
	}
	code[LENGTH - 1] = (struct bpf_insn){ .code = BPF_JMP | BPF_EXIT };

	union bpf_attr load = { .prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = LENGTH,
				.insns = (long)code, .license = (long)"", .prog_name = "late_filter" };
	union bpf_attr run = { .test = { .prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load),
					 .data_in = (long)packet, .data_size_in = sizeof packet, .repeat = 2000 } };

	FOR_MILLISECONDS(atol(arguments[1]))
	if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof run)) {
		perror("filter");
		return 1;
	}
}
