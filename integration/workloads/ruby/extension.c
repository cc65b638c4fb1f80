// A C extension that calls back into Ruby.
#include <ruby.h>

static VALUE relay_call(VALUE module, VALUE object)
{
	VALUE result = rb_funcall(object, rb_intern("call"), 0);

	__asm__ volatile("");
	return result;
}

void Init_relay(void)
{
	rb_define_singleton_method(rb_define_module("Relay"), "call", relay_call, 1);
}
