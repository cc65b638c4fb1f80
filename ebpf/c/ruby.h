// Walks the control frames of CRuby.
#pragma once
#include "ruby_names.h"

#define MAX_NESTED_SCOPES 32
#define MAX_STACK_BYTES (1 << 30)
#define USUAL_STACK_BYTES (1 << 20)

// The three words at and below a frame's environment pointer.
struct ruby_scope {
	u64 method; // a method entry, a lexical scope, the special variables, or nothing
	u64 outer;
	u64 flags;
};

enum {
	SCOPE_KIND_MASK = 0x7fff0001,
	SCOPE_METHOD = 0x11110001,
	SCOPE_BLOCK = 0x22220001,
	SCOPE_CLASS = 0x33330001,
	SCOPE_TOP = 0x44440001,
	SCOPE_C_METHOD = 0x55550001,
	SCOPE_C_BLOCK = 0x66660001,
	SCOPE_EVAL = 0x77770001,
	SCOPE_RESCUE = 0x78880001,
	SCOPE_DUMMY = 0x79990001,
	SCOPE_IS_OUTERMOST = 0x2,
	SCOPE_ENDS_EVAL_LOOP = 0x20,
};

INLINE long read_scope(struct ruby_scope *scope, u64 environment)
{
	return read_user(scope, sizeof *scope, (environment & ~3) - 2 * sizeof(u64));
}

// Set in the result of `find_ruby_method` if the method does not keep the frame's code alive.
#define IS_EVALUATED 1

// The entry of the method that a scope is written in, or 0. Leaves the entry's head in `text`.
GLOBAL u64 find_ruby_method(u64 method, u64 outer, u64 flags)
{
	struct script_scratch *script = this_script();
	struct ruby_scope scope = { method, outer, flags };
	u64 marks = 0;

	for (int level = 0; script && level < MAX_NESTED_SCOPES; level++) {
		u64 head = scope.method ? load_head(script, scope.method) : 0;

		marks |= (scope.flags & SCOPE_KIND_MASK) == SCOPE_EVAL;
		OPAQUE(marks);
		if (is_memo(head, RUBY(script)->memo_specials)) {
			scope.method = head_word(script, RUBY(script)->specials_method);
			head = scope.method ? load_head(script, scope.method) : 0;
		}
		if (is_memo(head, RUBY(script)->memo_method))
			return scope.method | marks;
		if (scope.flags & SCOPE_IS_OUTERMOST || read_scope(&scope, scope.outer))
			break;
	}
	return 0;
}

// The process's own key for a frame, or 0 if it is none. Makes it the frame at hand.
GLOBAL u64 identify_ruby_frame(u64 iseq, u64 found)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 method = found & ~IS_EVALUATED, definition = 0, serial = 0;

	script->hash = combine(0, iseq);
	if (method) {
		definition = head_word(script, layout->method_definition);
		script->hash = combine(combine(script->hash, head_word(script, layout->method_owner)),
				       head_word(script, layout->method_called_id));
		serial = layout->definition_serial ? user_word(definition + layout->definition_serial) : 0;
		script->hash = combine(script->hash, serial ?: definition);
	}
	// No two definitions have the same serial number. Other code is known by its content.
	if (iseq ? (!serial || found & IS_EVALUATED) && !examine_iseq(iseq) : !method)
		return 0;
	script->iseq = iseq;
	script->method = method;
	script->name_flags = script->class_name = script->method_name = 0;
	return code_key(state, script->hash);
}

// The key that the frame at hand has in all forks of the family, or else its own.
GLOBAL u64 share_ruby_frame(u64 own_key)
{
	struct script_scratch *script = this_script();

	if (!script)
		return own_key;
	if (find_alias(own_key))
		return script->last_key;
	if ((script->method && !find_method_names()) || (script->iseq && !examine_iseq(script->iseq)))
		script->is_unshared = 1;
	examine_method_names(script);
	script->name_flags |= script->is_unshared ? 0 : DESCRIPTION_HAS_NAMES;
	return share_key(own_key);
}

GLOBAL int add_ruby_frame(u64 key, u32 position, u32 flags)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;
	if (begin_description(script, key, script->iseq, script->method)) {
		if (script->iseq)
			examine_iseq(script->iseq);
		if (script->method) {
			excerpt(script->method, OBJECT_HEAD_BYTES);
			excerpt(user_word(script->method + RUBY(script)->method_definition), RUBY(script)->definition_bytes);
		}
		examine_method_names(script);
		script->description.flags = script->name_flags;
		script->description.class_name = script->class_name;
		script->description.method_name = script->method_name;
		// Otherwise the names of classes and of C methods are read from the process.
		script->needs_reader |= ~script->name_flags & DESCRIPTION_HAS_NAMES;
		send_description();
	}
	add_script_frame(script, key, position, flags);
	return 0;
}

GLOBAL int ruby_step(void)
{
	struct script_scratch *script = this_script();
	struct ruby_scope scope;

	if (!script)
		return SCRIPT_UNREADABLE;

	struct ruby_layout *layout = RUBY(script);
	// A frame that is being pushed is visible before all its fields are.
	int failure = script->last_code ? SCRIPT_UNREADABLE : SCRIPT_CONTINUE;

	script->last_code = script->cursor;
	if (script->cursor >= script->end)
		return SCRIPT_WHOLE;

	// Control frames lie side by side, and so do most environments.
	struct window *frames = &script->frames_window, *values = &script->values_window;
	u64 frame = script->cursor, position, iseq, environment;

	if (read_through(frames, &position, frame + layout->frame_instruction) ||
	    read_through(frames, &iseq, frame + layout->frame_iseq) ||
	    read_through(frames, &environment, frame + layout->frame_environment))
		return SCRIPT_UNREADABLE;
	script->cursor += layout->frame_bytes;
	// One that a closure has moved to the heap has no neighbours, and would only displace the others.
	if (script->end - environment > USUAL_STACK_BYTES
		    ? read_scope(&scope, environment)
		    : read_through(values, &scope.flags, environment) ||
			      read_through(values, &scope.outer, environment - sizeof(u64)) ||
			      read_through(values, &scope.method, environment - 2 * sizeof(u64)))
		return failure;

	u32 flags = scope.flags & SCOPE_ENDS_EVAL_LOOP ? SCRIPT_ENTRY : 0;

	switch (scope.flags & SCOPE_KIND_MASK) {
	case SCOPE_C_BLOCK:
	case SCOPE_DUMMY:
		return SCRIPT_CONTINUE;
	case SCOPE_C_METHOD:
		iseq = 0;
		flags = SCRIPT_C_METHOD;
		break;
	case SCOPE_RESCUE:
		flags |= SCRIPT_RESCUE;
		break;
	case SCOPE_TOP:
		// The one under which a C extension is loaded runs no code.
		if (!iseq)
			return SCRIPT_CONTINUE;
		break;
	case SCOPE_METHOD:
	case SCOPE_BLOCK:
	case SCOPE_CLASS:
	case SCOPE_EVAL:
		break;
	default:
		return failure;
	}

	// Deep stacks pass through the same methods again and again.
	u64 tag = memo_tag(script, combine(hash_pair(iseq, scope.method), scope.flags & SCOPE_IS_OUTERMOST ? 0 : scope.outer));
	struct memo *memo = memo_for(script, tag);

	if (memo->tag == tag) {
		add_script_frame(script, memo->value, position, flags);
		return SCRIPT_CONTINUE;
	}

	u64 key = identify_ruby_frame(iseq, find_ruby_method(scope.method, scope.outer, scope.flags));

	if (!key)
		return failure;
	// Evaluated code may take its name from the code around it.
	if (script->is_forked && layout->symbols_low | layout->symbols_high && (scope.flags & SCOPE_KIND_MASK) != SCOPE_EVAL)
		key = share_ruby_frame(key);
	add_ruby_frame(key, position, flags);
	*memo = (struct memo){ tag, key };
	return SCRIPT_CONTINUE;
}

// Says whether `thread` is the sampled thread, and if so points the cursor at the leaf of its present fiber.
GLOBAL int begin_ruby(u64 thread, u64 stack_pointer)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct ruby_layout *layout = RUBY(script);

	if (read_user(script->object, OBJECT_COPY_BYTES, user_word(thread + layout->thread_context)) ||
	    COPIED(u64, script->object, layout->context_thread) != thread ||
	    COPIED(u64, script->object, layout->context_native_top) - stack_pointer >
		    COPIED(u64, script->object, layout->context_native_bytes))
		return 0;
	script->cursor = COPIED(u64, script->object, layout->context_frame);
	script->end = COPIED(u64, script->object, layout->context_stack) +
		      COPIED(u64, script->object, layout->context_stack_words) * sizeof(u64);
	// A thread that is starting or ending has no stack.
	if (script->end - script->cursor > MAX_STACK_BYTES || !script->cursor)
		script->cursor = script->end;
	script->vm = user_word(thread + layout->thread_vm);

	// The flag is the whole VM's. A thread that has given up the VM's lock is not "runnable", which is 0.
	u64 heap = user_word(script->vm + layout->vm_heap);

	if (user_word(heap + layout->heap_flags) & layout->heap_is_collecting &&
	    !(user_word(thread + layout->thread_status) & 3))
		state->header.flags |= FLAG_COLLECTING_GARBAGE;
	return 1;
}
