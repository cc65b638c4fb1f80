// A JIT in small: it copies a loop into anonymous memory, and names it in a perf map.
#include "burn.h"

#include <sys/mman.h>

// push %rbp; mov %rsp, %rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret
static const unsigned char LOOP[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };

static int is_silent;

KEEP void run(const char *thread_name, void *code)
{
	FILE *name = fopen("/proc/self/comm", "w");

	fputs(thread_name, name);
	fclose(name);
	FOR_MILLISECONDS(is_silent ? 40 : 200)
	((void (*)(long))code)(1000000);
	// A perf map has no times, so the agent must see a line before the next takes its place.
	usleep(is_silent ? 0 : 400000);
}

// With an argument, it writes no map.
int main(int count, char **arguments)
{
	char path[64], *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
	memcpy(code, LOOP, sizeof LOOP);
	memcpy(code + 64, LOOP, sizeof LOOP);

	FILE *map = fopen((is_silent = count > 1) ? "/dev/null" : path, "w");

	setbuf(map, 0);
	fprintf(map, "nonsense\n%p 0x10 first rule\n%lx 10 sec", code, (long)code + 64);
	run("first", code);
	run("half-written", code + 64);
	fprintf(map, "ond\n%lx 10 third\n", (long)code);
	run("second", code + 64);
	run("third", code);
	return 0;
}
