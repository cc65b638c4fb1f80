// Prints the fields of `struct perl_layout` for the Perl whose headers it is compiled with. See scripts/add-perl-layout.
#define PERL_CORE
#include "EXTERN.h"
#include "perl.h"

#undef printf
#define SHOW(name, value) printf(#name " %lu\n", (unsigned long)(value))
#define FIELD(name, type, field) SHOW(name, offsetof(type, field))
#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

// What the walker takes for granted.
_Static_assert(offsetof(SV, sv_any) == 0 && offsetof(SV, sv_flags) == 12 && offsetof(SV, sv_u) == 16, "a value's head");
_Static_assert(SVTYPEMASK == 0xff && CXTYPEMASK == 0xf, "the masks of types");
_Static_assert(offsetof(HEK, hek_len) == 4 && offsetof(HEK, hek_key) == 8 && HVhek_UTF8 == 1, "a shared string");
_Static_assert(offsetof(PERL_CONTEXT, cx_type) == 0 && sizeof(PERL_CONTEXT) <= 128, "a context");
_Static_assert(CXt_NULL == 0 && OP_NULL == 0, "the null types");
_Static_assert(offsetof(PERL_CONTEXT, blk_sub.cv) == offsetof(PERL_CONTEXT, blk_format.cv), "a format is like a sub");
_Static_assert(offsetof(PERL_CONTEXT, blk_sub.retop) == offsetof(PERL_CONTEXT, blk_eval.retop), "so is an eval");

// The bits of an op that has only this field set.
static unsigned bits_of(OP op)
{
	U16 bits;

	memcpy(&bits, (char *)&op + END_OF(OP, op_targ), sizeof bits);
	return bits;
}

static void show_interpreter(void)
{
#ifdef USE_ITHREADS
	FIELD(interpreter_op, PerlInterpreter, Iop);
	FIELD(interpreter_cop, PerlInterpreter, Icurcop);
	FIELD(interpreter_stack_info, PerlInterpreter, Icurstackinfo);
	FIELD(interpreter_main_stack, PerlInterpreter, Imainstack);
	FIELD(interpreter_save_stack, PerlInterpreter, Isavestack);
	// The size of `struct stat` depends on the architecture, so stacktap adds it.
	_Static_assert(offsetof(PerlInterpreter, Imainstack) < offsetof(PerlInterpreter, Istatcache), "no stat before");
	_Static_assert(offsetof(PerlInterpreter, Istatcache) < offsetof(PerlInterpreter, Itop_env), "a stat before");
	SHOW(interpreter_jump, offsetof(PerlInterpreter, Itop_env) - sizeof(Stat_t));
#endif
}

static void show_contexts(void)
{
	SHOW(info_bytes, END_OF(PERL_SI, si_type));
	FIELD(info_stack, PERL_SI, si_stack);
	FIELD(info_contexts, PERL_SI, si_cxstack);
	FIELD(info_previous, PERL_SI, si_prev);
	FIELD(info_top, PERL_SI, si_cxix);
#if PERL_VERSION >= 32
	FIELD(info_top_frame, PERL_SI, si_cxsubix);
#endif
	FIELD(info_type, PERL_SI, si_type);
	SHOW(info_multicall, PERLSI_MULTICALL);
	FIELD(jump_previous, JMPENV, je_prev);
	SHOW(context_bytes, sizeof(PERL_CONTEXT));
	FIELD(context_save_index, PERL_CONTEXT, blk_oldsaveix);
	FIELD(context_cop, PERL_CONTEXT, blk_oldcop);
	FIELD(context_return_op, PERL_CONTEXT, blk_sub.retop);
	FIELD(sub_cv, PERL_CONTEXT, blk_sub.cv);
	FIELD(sub_old_depth, PERL_CONTEXT, blk_sub.olddepth);
	FIELD(eval_required_name, PERL_CONTEXT, blk_eval.old_namesv);
	SHOW(context_sub, CXt_SUB);
	SHOW(context_format, CXt_FORMAT);
	SHOW(context_eval, CXt_EVAL);
	SHOW(context_substitution, CXt_SUBST);
#ifdef CXt_DEFER
	SHOW(context_defer, CXt_DEFER);
#endif
	SHOW(is_multicall, CXp_MULTICALL);
	SHOW(is_in_pattern, CXp_SUB_RE);
	SHOW(is_repeated_sub, CXp_SUB_RE_FAKE);
	SHOW(is_eval_block, CXp_TRYBLOCK);
#ifdef CXp_TRY
	SHOW(is_try, CXp_TRY);
#endif
	SHOW(saved_op, SAVEt_OP);
}

static void show_ops(void)
{
	SHOW(op_bytes, sizeof(UNOP));
	FIELD(op_next, OP, op_next);
	FIELD(op_sibling, OP, op_sibparent);
	FIELD(op_target, OP, op_targ);
	SHOW(op_bits, END_OF(OP, op_targ));
	FIELD(op_flags, OP, op_flags);
	FIELD(op_first, UNOP, op_first);
	SHOW(op_type_mask, bits_of((OP){ .op_type = 511 }));
	SHOW(op_has_sibling, bits_of((OP){ .op_moresib = 1 }));
	SHOW(op_has_children, OPf_KIDS);
	SHOW(op_nextstate, OP_NEXTSTATE);
	SHOW(op_scope, OP_SCOPE);
	SHOW(op_entersub, OP_ENTERSUB);
	SHOW(op_leavesub, OP_LEAVESUB);
	SHOW(op_return, OP_RETURN);
	SHOW(cop_bytes, END_OF(COP, cop_seq));
	FIELD(cop_line, COP, cop_line);
#ifdef USE_ITHREADS
	FIELD(cop_file, COP, cop_file);
#else
	FIELD(cop_file, COP, cop_filegv);
#endif
	FIELD(cop_sequence, COP, cop_seq);
}

static void show_values(void)
{
	SHOW(type_glob, SVt_PVGV);
	SHOW(type_array, SVt_PVAV);
	SHOW(type_hash, SVt_PVHV);
	SHOW(type_sub, SVt_PVCV);
	SHOW(type_format, SVt_PVFM);
	SHOW(cv_bytes, END_OF(XPVCV, xcv_flags));
	FIELD(cv_stash, XPVCV, xcv_stash);
	FIELD(cv_glob, XPVCV, xcv_gv_u);
	FIELD(cv_flags, XPVCV, xcv_flags);
	SHOW(cv_is_named, CVf_NAMED);
	SHOW(cv_is_lexical, CVf_LEXICAL);
	FIELD(glob_name, XPVGV, xiv_u.xivu_namehek);
	FIELD(glob_stash, XPVGV, xnv_u.xgv_stash);
	FIELD(slots_glob, GP, gp_egv);
	SHOW(hash_has_extension, SVf_OOK);
	FIELD(hash_last_bucket, XPVHV, xhv_max);
#if PERL_VERSION >= 36
	FIELD(hash_extension, struct xpvhv_with_aux, xhv_aux);
#endif
	FIELD(extension_name, struct xpvhv_aux, xhv_name_u);
	FIELD(extension_name_count, struct xpvhv_aux, xhv_name_count);
}

int main(void)
{
	SHOW(release, PERL_VERSION);
	show_interpreter();
	show_contexts();
	show_ops();
	show_values();
}
