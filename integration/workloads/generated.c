// A JIT in small: it copies a loop into anonymous memory, and names it in a perf map.
#include "burn.h"

#include <sys/mman.h>

// push %rbp; mov %rsp, %rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret
static const unsigned char LOOP[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };

static long milliseconds = 200, rest = 400;
static const char *awaited_file;

KEEP void run(const char *thread_name, void *code)
{
	FILE *name = fopen("/proc/self/comm", "w");

	fputs(thread_name, name);
	fclose(name);
	FOR_MILLISECONDS(milliseconds)
	((void (*)(long))code)(100000);
	// Code has a name only if the agent has seen its line before the next takes its place.
	usleep(rest * 1000);
}

static void name_in_turn(FILE *map, char *code)
{
	fprintf(map, "nonsense\n%p 0x10 first rule\n%lx 10 sec", code, (long)code + 64);
	run("first", code);
	run("half-written", code + 64);
	fprintf(map, "ond\n%lx 10 third\n", (long)code);
	run("second", code + 64);
	run("third", code);
}

// Without a pause. Each thread name is the name that the code has meanwhile.
static void replace(FILE *map, char *code)
{
	char name[16];

	for (int turn = 0; turn < 60; turn++) {
		snprintf(name, sizeof name, "turn%d", turn);
		fprintf(map, "%p 10 %s\n", code, name);
		milliseconds = turn % 20 ? 3 : 150;
		run(name, code);
	}
}

// Runs one loop that it never names, one that it names at once and one that it names later.
static void name_some(FILE *map, char *code)
{
	// Far enough that the lines here displace no earlier one that covers it.
	char *far = mmap(code - (1L << 30), 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	fprintf(map, "%p 10 early\n", code + 64);
	run("unnamed", memcpy(far, LOOP, sizeof LOOP));
	while (awaited_file && access(awaited_file, F_OK))
		usleep(1000);
	run("early", code + 64);
	fprintf(map, "%p 10 late\n", code + 128);
	// The agent has found no map so far, and looks less and less often.
	if (awaited_file)
		milliseconds = 600;
	run("late", code + 128);
}

// generated [silent [FILE] | replace | w | a]: the last two are how it opens its map. With FILE it
// waits after its first loop until that exists.
int main(int count, char **arguments)
{
	char path[64], *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	const char *task = count > 1 ? arguments[1] : "";

	snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
	for (int offset = 0; offset <= 128; offset += 64)
		memcpy(code + offset, LOOP, sizeof LOOP);

	FILE *map = fopen(strcmp(task, "silent") ? path : "/dev/null", strcmp(task, "a") ? "w" : "a");

	setbuf(map, 0);
	if (count == 1) {
		name_in_turn(map, code);
		return 0;
	}
	rest = 0;
	awaited_file = arguments[2];
	milliseconds = strcmp(task, "silent") ? 150 : 50;
	(strcmp(task, "replace") ? name_some : replace)(map, code);
	return 0;
}
