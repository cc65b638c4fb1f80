// A C extension that puts a false table of symbols in the last variable of libruby, and waits.
#define _GNU_SOURCE
#include <link.h>
#include <ruby.h>

static int plant(struct dl_phdr_info *file, size_t size, void *table)
{
	for (int index = 0; index < file->dlpi_phnum && strstr(file->dlpi_name, "libruby"); index++) {
		const ElfW(Phdr) *segment = &file->dlpi_phdr[index];

		if (segment->p_type == PT_LOAD && segment->p_flags & PF_W)
			((void **)((file->dlpi_addr + segment->p_vaddr + segment->p_filesz) & -8))[-1] = table;
	}
	return 0;
}

void Init_false_symbols(void)
{
	VALUE table = rb_eval_string("$table = [(0..127).flat_map { |id| [id.chr, nil] }]");

	dl_iterate_phdr(plant, (void *)table);
	puts("ready");
	fflush(stdout);
	_exit(getchar() == EOF);
}
