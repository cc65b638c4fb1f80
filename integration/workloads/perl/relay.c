// XS subs that call back into Perl in each way. The first argument is the callback, which gets the others.
#define PERL_NO_GET_CONTEXT
#include "EXTERN.h"
#include "perl.h"

#include "XSUB.h"

static void call_with_rest(pTHX_ I32 ax, I32 items, I32 flags)
{
	dSP;

	PUSHMARK(SP);
	for (I32 index = 1; index < items; index++)
		XPUSHs(ST(index));
	PUTBACK;
	call_sv(ST(0), G_VOID | G_DISCARD | flags);
}

XS(relay_call)
{
	dXSARGS;
	call_with_rest(aTHX_ ax, items, 0);
	XSRETURN_EMPTY;
}

XS(relay_trap)
{
	dXSARGS;
	call_with_rest(aTHX_ ax, items, G_EVAL);
	XSRETURN_EMPTY;
}

XS(relay_evaluate)
{
	dXSARGS;
	PERL_UNUSED_VAR(items);
	eval_sv(ST(0), G_VOID | G_DISCARD);
	XSRETURN_EMPTY;
}

__attribute__((noinline)) void between_calls(void)
{
	for (volatile int turn = 0; turn < 60000000; turn++)
		;
}

XS(relay_repeat)
{
	dXSARGS;
	dMULTICALL;
	U8 gimme = G_SCALAR;

	PERL_UNUSED_VAR(items);
	PUSH_MULTICALL((CV *)SvRV(ST(0)));
	MULTICALL;
	between_calls();
	POP_MULTICALL;
	XSRETURN_EMPTY;
}
