// Walks the frames of PHP.
#pragma once
#include "abi/abi.h"

// Offsets, sizes and masks from scripts/add-php-layout. What a release lacks is 0.
struct php_layout {
	u32 globals_cache_limit, globals_bailout, globals_frame, globals_exception_op, globals_throwing_op;
	u32 frame_bytes, frame_op, frame_function, frame_this, frame_flags, frame_previous;
	u32 frame_is_top, frame_is_generator;
	u32 function_bytes, function_flags, function_name, function_class, function_file;
	u32 function_ops, function_op_count, function_handler, function_is_trampoline;
	u32 op_bytes, op_line, op_code, op_extension, code_of_include;
	// From 8.4. The two tables are where their symbols say, counted from the globals.
	u32 code_of_frameless_call, frameless_functions, frameless_handlers;
	u32 class_name, generator_frame, generator_delegate, generator_placeholder;
};

// What holds in every supported release. The first byte of a function is its kind.
enum php_function_kind { PHP_INTERNAL_FUNCTION = 1, PHP_USER_FUNCTION = 2, PHP_EVALUATED_CODE = 4 };
#define PHP_STRING_FLAGS 4
#define PHP_STRING_LENGTH 16
#define PHP_STRING_TEXT 24
#define PHP_TYPE_MASK 15
#define PHP_TYPE_STRING 6
// It outlasts the request.
#define PHP_STRING_IS_PERMANENT 0x100
// A longer name is shortened.
#define PHP_MAX_TEXT_BYTES 1024

// A frame's position is its line.
enum php_frame_flag {
	PHP_FRAME_IS_INTERNAL = 2,
	// A generator in `yield from`. Those of one chain come after the generator that runs, outermost first.
	PHP_FRAME_DELEGATES = 4,
	// It has no code. The frames after it are of the code that has resumed a fiber.
	PHP_FRAME_ENDS_FIBER = 8,
	// An internal function that gets no frame. It comes after its caller, and may have returned.
	PHP_FRAME_IS_FRAMELESS = 16,
};
// Above those: the kind of `include` or `eval` that it is running, as one bit.
#define PHP_INCLUSION_SHIFT 5
#define PHP_INCLUSION_MASK 0x1f
// And in the rest: the line that the frame itself has, which in the leaf may lag behind the VM's register.
#define PHP_SAVED_LINE_SHIFT 10

// The operands of the JIT's mapping. `bias` is an address in the eval loop, with the size of the loop's frame in its top
// byte, or 0 there if the frame pointer leads to that frame. `extent` says how far PHP's code reaches around the address.
#define PHP_JIT_FRAME_SHIFT 56
#define PHP_JIT_FRAME_UNIT 16
#define PHP_JIT_REACH_SHIFT 16
#define PHP_JIT_REACH_UNIT 4096

#ifndef LAYOUT_ONLY
#include "runtimes/php/jit.h"
#include "runtimes/php/names.h"

// Where the VM that gcc builds keeps its `opline`.
#ifdef TARGET_ARM64
#define PHP_OP_REGISTER 28
#else
#define PHP_OP_REGISTER R15
#endif
#define PHP_OP_COPY_BYTES 32
// One for each number of arguments.
#define PHP_FRAMELESS_CODES 4

// Copies an op of the function in `object` to `text`. Returns its line, or 0 if the function has no such op.
GLOBAL u32 load_php_op(u64 op)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct php_layout *layout = PHP(script);
	u64 distance = op - COPIED(u64, script->object, layout->function_ops);

	if (distance >= (u64)COPIED(u32, script->object, layout->function_op_count) * layout->op_bytes ||
	    distance % (layout->op_bytes ?: 1) || read_user(script->text, PHP_OP_COPY_BYTES, op))
		return 0;
	return *(u32 *)masked((u8 *)script->text, PHP_OP_COPY_BYTES, layout->op_line);
}

// Adds to `flags` what the present op of the frame in `frame` says, and returns its line.
INLINE u32 find_php_line(struct script_scratch *script, u32 *flags)
{
	struct php_layout *layout = PHP(script);
	u64 op = COPIED(u64, script->frame, layout->frame_op), globals = PHP_WALK(script)->globals;

	if (op == globals + layout->globals_exception_op)
		op = user_word(globals + layout->globals_throwing_op);

	u32 line = load_php_op(op);
	u32 code = *(u8 *)masked((u8 *)script->text, PHP_OP_COPY_BYTES, layout->op_code);
	u32 extension = *(u32 *)masked((u8 *)script->text, PHP_OP_COPY_BYTES, layout->op_extension);

	if (line && code == layout->code_of_include)
		*flags |= (extension & PHP_INCLUSION_MASK) << PHP_INCLUSION_SHIFT;
	if (line && layout->frameless_functions && code - layout->code_of_frameless_call < PHP_FRAMELESS_CODES) {
		u64 offset = (u64)extension * sizeof(u64);

		PHP_WALK(script)->frameless = user_word(user_word(globals + (s32)layout->frameless_functions) + offset);
		PHP_WALK(script)->frameless_handler = user_word(user_word(globals + (s32)layout->frameless_handlers) + offset);
	}
	*flags |= line >> (32 - PHP_SAVED_LINE_SHIFT) ? 0 : line << PHP_SAVED_LINE_SHIFT;
	// The VM saves its op only before what may throw. A function that it has called may have another use for the register.
	return (PHP_WALK(script)->depth == 1 ? load_php_op(PHP_WALK(script)->op_in_register) : 0) ?: line;
}

// The next generator that delegates to the running one, as a frame. 0 after the last.
INLINE u64 next_php_delegator(struct script_scratch *script)
{
	struct php_walk *walk = PHP_WALK(script);
	u64 delegate = walk->generator ? user_word(walk->generator + PHP(script)->generator_delegate) : 0;
	u64 frame = delegate ? user_word(walk->generator + PHP(script)->generator_frame) : 0;

	// The one that runs may have just begun to delegate.
	walk->generator = frame == walk->running ? 0 : delegate;
	return walk->generator ? frame : 0;
}

// Copies a function to `object`, and returns its kind. An internal one is shorter, and may end its mapping.
INLINE u8 load_php_function(struct script_scratch *script, u64 function)
{
	if (!copy_up_to(script->object, OBJECT_COPY_BYTES, PHP(script)->function_bytes, function))
		return script->object[0];
	if (!copy_up_to(script->object, OBJECT_COPY_BYTES, PHP(script)->function_handler + sizeof(u64), function))
		return script->object[0] & PHP_INTERNAL_FUNCTION;
	return 0;
}

// Code that has just been included is freed while its frame is still the leaf.
INLINE int php_fault(struct script_scratch *script)
{
	PHP_WALK(script)->frameless = 0;
	return PHP_WALK(script)->depth == 1 ? SCRIPT_CONTINUE : SCRIPT_UNREADABLE;
}

// Copies the next frame to `frame`, and leaves its function and its flags in the walk. Returns a script_outcome.
GLOBAL int load_php_frame(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return SCRIPT_UNREADABLE;

	struct php_layout *layout = PHP(script);
	struct php_walk *walk = PHP_WALK(script);

	walk->function = walk->frameless;
	walk->frameless = 0;
	walk->flags = PHP_FRAME_IS_FRAMELESS;
	if (walk->function)
		return SCRIPT_CONTINUE;

	u64 delegator = next_php_delegator(script), frame = delegator ?: walk->cursor;

	if (!frame)
		return SCRIPT_WHOLE;
	if (copy_up_to(script->frame, FRAME_COPY_BYTES, layout->frame_bytes, frame))
		return SCRIPT_UNREADABLE;
	walk->function = COPIED(u64, script->frame, layout->frame_function);
	walk->flags = PHP_FRAME_DELEGATES;
	if (delegator)
		return SCRIPT_CONTINUE;

	u64 generator = COPIED(u64, script->frame, layout->frame_this);
	u32 call = COPIED(u32, script->frame, layout->frame_flags);

	walk->cursor = COPIED(u64, script->frame, layout->frame_previous);
	walk->flags = call & layout->frame_is_top ? SCRIPT_ENTRY : 0;
	// After a generator's, a frame without a function may stand for a chain of `yield from`.
	if (walk->function)
		walk->running = call & layout->frame_is_generator ? frame : 0;
	else if (walk->running && generator + layout->generator_placeholder == frame)
		walk->generator = generator;
	return SCRIPT_CONTINUE;
}

GLOBAL int step_php(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return SCRIPT_UNREADABLE;

	struct php_layout *layout = PHP(script);
	struct php_walk *walk = PHP_WALK(script);
	int outcome = load_php_frame();

	walk->depth++;
	if (outcome != SCRIPT_CONTINUE || !walk->function)
		return outcome;

	u8 kind = load_php_function(script, walk->function);
	u32 line = 0, flags = walk->flags;

	walk->name = COPIED(u64, script->object, layout->function_name);
	walk->class = COPIED(u64, script->object, layout->function_class);
	walk->file = walk->handler = 0;
	if (kind == PHP_INTERNAL_FUNCTION) {
		flags = PHP_FRAME_IS_INTERNAL | (flags & PHP_FRAME_IS_FRAMELESS);
		walk->handler = flags & PHP_FRAME_IS_FRAMELESS ? walk->frameless_handler
							       : COPIED(u64, script->object, layout->function_handler);
		// The other that has no name takes the place of a missing constructor.
		if (!walk->name && !walk->handler)
			add_script_frame(script, 0, 0, PHP_FRAME_ENDS_FIBER);
		if (!walk->name)
			return SCRIPT_CONTINUE;
	} else if (kind != PHP_USER_FUNCTION && kind != PHP_EVALUATED_CODE) {
		return php_fault(script);
	} else if (COPIED(u32, script->object, layout->function_flags) & layout->function_is_trampoline) {
		// It is about to become the frame of `__call`.
		add_script_frame(script, 0, 0, flags);
		return SCRIPT_CONTINUE;
	} else {
		walk->file = COPIED(u64, script->object, layout->function_file);
		line = find_php_line(script, &flags);
	}
	return yield_php_frame(line, flags) ? SCRIPT_CONTINUE : php_fault(script);
}

// One thread runs PHP, and has the buffer for PHP's `longjmp` on its stack. Any other's stack lies above that, or ends
// at its thread pointer below. It is nearly always the first thread, which also counts while it is between two fibers.
INLINE int runs_php(struct scratch *state, u64 bailout)
{
	u64 distance = bailout - state->leaf_stack_pointer;

	return state->header.pid == state->header.tid ||
	       (bailout > state->leaf_stack_pointer && state->header.thread_pointer - state->leaf_stack_pointer > distance);
}

// `globals` is PHP's `executor_globals`.
GLOBAL int begin_php(u64 globals)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	// From the first request on, this field points to itself.
	u64 limit = globals + PHP(script)->globals_cache_limit;

	if (user_word(limit) != limit)
		return 0;
	PHP_WALK(script)->globals = globals;
	PHP_WALK(script)->op_in_register = state->regs.value[PHP_OP_REGISTER];
	if (runs_php(state, user_word(globals + PHP(script)->globals_bailout)))
		PHP_WALK(script)->cursor = user_word(globals + PHP(script)->globals_frame);
	return 1;
}

RUNTIME(php) = { .begin = begin_php, .step = step_php, .unwind = unwind_php_jit, .describe = describe_php };
#endif
