// Lists the eBPF programs and trampolines that are already loaded. /proc/kallsyms does not give their sizes.
#pragma once
#include "state.h"

#define MAX_FUNCTIONS 256
#define MAX_TRAMPOLINES_IN_A_ROW 32
#define MAX_GENERATED_BYTES (64 << 20)

struct each_program {
	void *meta;
	struct bpf_prog *program;
};

// Returns 0 if there is no symbol at this address, as at the head of the kernel's list of them.
GLOBAL int send_symbol(u64 address)
{
	struct bpf_ksym *symbol = (void *)address;
	u64 start = KERNEL(symbol->start), length = KERNEL(symbol->end) - start;
	struct generated_symbol *record = length - 1 < MAX_GENERATED_BYTES ? ring_reserve(&ring, sizeof *record, 0) : 0;

	if (!record)
		return 0;
	record->kind = RECORD_GENERATED_SYMBOL;
	record->address = start;
	record->length = length;
	if (read_kernel_string(record->name, sizeof record->name, symbol->name) < 4 ||
	    *(u32 *)record->name != ('b' | 'p' << 8 | 'f' << 16 | '_' << 24)) {
		ring_discard(record, RING_NO_WAKEUP);
		return 0;
	}
	ring_submit(record, RING_NO_WAKEUP);
	return 1;
}

// One list has the symbols of programs and of trampolines, so each trampoline follows some program.
GLOBAL int send_function(u64 program)
{
	struct bpf_prog_aux *details = KERNEL(((struct bpf_prog *)program)->aux);
	struct bpf_ksym *symbol = &details->ksym;

	for (int count = 0; count <= MAX_TRAMPOLINES_IN_A_ROW && send_symbol((u64)symbol); count++) {
		symbol = (void *)KERNEL(symbol->lnode.next) - FIELD_OFFSET(struct bpf_ksym, lnode);
		if (KERNEL(symbol->prog))
			break;
	}
	return 0;
}

SECTION("iter/bpf_prog") int on_each_program(struct each_program *context)
{
	struct bpf_prog *program;

	// As a plain address, so that the verifier lets it be passed on.
	if (read_kernel(&program, sizeof program, &context->program) || !program)
		return 0;

	struct bpf_prog_aux *details = KERNEL(program->aux);
	struct bpf_prog **functions = KERNEL(details->func);
	u32 count = KERNEL(details->func_cnt);

	send_function((u64)program);
	// The first of its functions is the program itself.
	for (u32 index = 1; index < MAX_FUNCTIONS && index < count; index++)
		send_function((u64)KERNEL(functions[index]));
	return 0;
}
