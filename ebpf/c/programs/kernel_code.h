// Lists the eBPF programs and trampolines that are already loaded. /proc/kallsyms does not give their sizes.
#pragma once
#include "base/state.h"

#define SYMBOLS_AT_ONCE 256
#define MAX_GENERATED_BYTES (64 << 20)

// The head of the kernel's list lies among the symbols, and is none.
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
	if (read_kernel_string(record->name, sizeof record->name, symbol->name) >= 4 &&
	    *(u32 *)record->name == ('b' | 'p' << 8 | 'f' << 16 | '_' << 24))
		ring_submit(record, RING_NO_WAKEUP);
	else
		ring_discard(record, RING_NO_WAKEUP);
	return 0;
}

// Returns the symbol to go on with, or 0 once the list has come round to `first`.
GLOBAL u64 send_symbols(u64 symbol, u64 first)
{
	for (int count = 0; count < SYMBOLS_AT_ONCE; count++) {
		u64 next = (u64)KERNEL(((struct bpf_ksym *)symbol)->lnode.next);

		send_symbol(symbol);
		symbol = next - FIELD_OFFSET(struct bpf_ksym, lnode);
		if (!next || symbol == first)
			return 0;
	}
	return symbol;
}

// Never attached. The agent runs it with its own descriptor, which leads to its own place in that list.
SECTION("raw_tracepoint/none") int list_kernel_code(u64 *arguments)
{
	struct task_struct *task = current_task();
	struct files_struct *files = KERNEL(task->files);
	struct fdtable *table = KERNEL(files->fdt);
	struct file **descriptors = KERNEL(table->fd), *file = KERNEL(descriptors[arguments[0]]);
	struct bpf_prog *program = KERNEL(file->private_data);
	struct bpf_prog_aux *details = KERNEL(program->aux);
	u64 first = (u64)&details->ksym, symbol = first;

	for (int count = 0; count < SYMBOLS_AT_ONCE && symbol; count++)
		symbol = send_symbols(symbol, first);
	return 0;
}
