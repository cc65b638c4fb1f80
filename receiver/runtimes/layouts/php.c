// Prints the layout of the PHP whose headers it is built with. scripts/add-php-layout runs it.
#include <php.h>
#include <zend_generators.h>

#define VALUE(name, value) printf(#name " %lu\n", (unsigned long)(value))
#define FIELD(name, type, field) VALUE(name, offsetof(type, field))
#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

_Static_assert(END_OF(zend_executor_globals, symtable_cache) == offsetof(zend_executor_globals, symtable_cache_limit),
	       "the limit of the cache points to itself");
_Static_assert(offsetof(zend_op_array, last) < offsetof(zend_op_array, filename) &&
		       offsetof(zend_op_array, opcodes) < offsetof(zend_op_array, filename),
	       "the file is the last field of a function that is read");
// What ebpf/c/runtimes/php.h takes for granted.
_Static_assert(offsetof(zend_function, type) == 0 && ZEND_INTERNAL_FUNCTION == 1 && ZEND_USER_FUNCTION == 2 && ZEND_EVAL_CODE == 4,
	       "the kinds of function");
_Static_assert(offsetof(zend_string, gc.u.type_info) == 4 && offsetof(zend_string, len) == 16 && offsetof(zend_string, val) == 24 &&
		       GC_TYPE_MASK == 15 && IS_STRING == 6 && IS_STR_PERMANENT == 0x100,
	       "the head of a string");
_Static_assert(ZEND_EVAL == 1 && ZEND_INCLUDE == 2 && ZEND_INCLUDE_ONCE == 4 && ZEND_REQUIRE == 8 && ZEND_REQUIRE_ONCE == 16,
	       "the kinds of inclusion");

int main(void)
{
	printf("%d.%d\n", PHP_MAJOR_VERSION, PHP_MINOR_VERSION);
	FIELD(globals_cache_limit, zend_executor_globals, symtable_cache_limit);
	FIELD(globals_bailout, zend_executor_globals, bailout);
	FIELD(globals_frame, zend_executor_globals, current_execute_data);
	FIELD(globals_exception_op, zend_executor_globals, exception_op);
	FIELD(globals_throwing_op, zend_executor_globals, opline_before_exception);

	VALUE(frame_bytes, END_OF(zend_execute_data, prev_execute_data));
	FIELD(frame_op, zend_execute_data, opline);
	FIELD(frame_function, zend_execute_data, func);
	FIELD(frame_this, zend_execute_data, This.value);
	FIELD(frame_flags, zend_execute_data, This.u1.type_info);
	FIELD(frame_previous, zend_execute_data, prev_execute_data);
	VALUE(frame_is_top, ZEND_CALL_TOP);
	VALUE(frame_is_generator, ZEND_CALL_GENERATOR);

	VALUE(function_bytes, END_OF(zend_op_array, filename));
	FIELD(function_flags, zend_function, common.fn_flags);
	FIELD(function_name, zend_function, common.function_name);
	FIELD(function_class, zend_function, common.scope);
	FIELD(function_file, zend_op_array, filename);
	FIELD(function_ops, zend_op_array, opcodes);
	FIELD(function_op_count, zend_op_array, last);
	FIELD(function_handler, zend_internal_function, handler);
	VALUE(function_is_trampoline, ZEND_ACC_CALL_VIA_TRAMPOLINE);

	VALUE(op_bytes, sizeof(zend_op));
	FIELD(op_line, zend_op, lineno);
	FIELD(op_code, zend_op, opcode);
	FIELD(op_extension, zend_op, extended_value);
	VALUE(code_of_include, ZEND_INCLUDE_OR_EVAL);
#ifdef ZEND_FRAMELESS_ICALL_0
	VALUE(code_of_frameless_call, ZEND_FRAMELESS_ICALL_0);
#endif

	FIELD(class_name, zend_class_entry, name);
	FIELD(generator_frame, zend_generator, execute_data);
	FIELD(generator_delegate, zend_generator, node.parent);
	FIELD(generator_placeholder, zend_generator, execute_fake);
	return 0;
}
