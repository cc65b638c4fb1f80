// NIFs for each kind of scheduler.
#include "../burn.h"
#include <erl_nif.h>

#define NIF(name) static KEEP ERL_NIF_TERM name(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[])

NIF(relay_burn)
{
	burn(5);
	return enif_make_int(env, 0);
}

NIF(relay_wait)
{
	puts("waiting");
	fflush(stdout);
	while (!sleep(1000))
		;
	return enif_make_int(env, 0);
}

NIF(relay_leak)
{
	static void *volatile kept;

	kept = malloc(64 << 20);
	return enif_make_int(env, !kept);
}

static ErlNifFunc functions[] = {
	{ "burn", 0, relay_burn, 0 },
	{ "burn_dirty", 0, relay_burn, ERL_NIF_DIRTY_JOB_CPU_BOUND },
	{ "burn_for_io", 0, relay_burn, ERL_NIF_DIRTY_JOB_IO_BOUND },
	{ "wait", 0, relay_wait, ERL_NIF_DIRTY_JOB_IO_BOUND },
	{ "leak", 0, relay_leak, 0 },
};

ERL_NIF_INIT(relay, functions, NULL, NULL, NULL, NULL)
