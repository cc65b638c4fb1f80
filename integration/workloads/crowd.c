// crowd COUNT anonymous|file [wait]: makes COUNT executable mappings, then burns CPU in generated
// code and in `plain`. With as many gaps between them, 30,000 make 60,000 lines of /proc/PID/maps.
#include "burn.h"
#include <fcntl.h>
#include <sys/mman.h>

#define PAGE 4096L

// push %rbp; mov %rsp,%rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret
static const unsigned char count_down[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };

KEEP void generated(void (*code)(long))
{
	FOR_MILLISECONDS(400)
	code(1000000);
}

KEEP void plain(void)
{
	burn(400);
}

int main(int count, char **arguments)
{
	long mappings = atol(arguments[1]);
	int file = strcmp(arguments[2], "file") ? -1 : open(arguments[0], O_RDONLY);
	char *area = mmap(NULL, 2 * PAGE * mappings, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (long index = 0; index < mappings; index++) {
		int source = index == mappings - 1 ? -1 : file;

		if (mmap(area + 2 * PAGE * index, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
			 MAP_PRIVATE | MAP_FIXED | (source < 0 ? MAP_ANONYMOUS : 0), source, 0) == MAP_FAILED)
			return perror("mmap"), 1;
	}

	void *code = memcpy(area + 2 * PAGE * (mappings - 1), count_down, sizeof count_down);

	if (count > 3)
		meet_test();
	generated(code);
	plain();
	return 0;
}
