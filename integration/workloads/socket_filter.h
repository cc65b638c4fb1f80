// An eBPF program that takes a while to run.
#pragma once
#include "burn.h"
#include <linux/bpf.h>
#include <string.h>
#include <sys/syscall.h>

// The file that includes this defines LENGTH, in instructions.
static int load_named(const char *name)
{
	static struct bpf_insn code[LENGTH];

	// A load, and a multiplication of what was loaded: nothing here can be worked out ahead.
	for (int at = 0; at < LENGTH; at += 2) {
		code[at] = (struct bpf_insn){ .code = BPF_LDX | BPF_MEM | BPF_W, .src_reg = 1 };
		code[at + 1] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MUL | BPF_K, .imm = 3 };
	}
	code[LENGTH - 1] = (struct bpf_insn){ .code = BPF_JMP | BPF_EXIT };

	union bpf_attr load = { .prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = LENGTH,
				.insns = (long)code, .license = (long)"" };

	strcpy(load.prog_name, name);
	return syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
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
