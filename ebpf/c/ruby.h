// Walks the control frames of CRuby.
#pragma once
#include "scripts.h"

#define RUBY(script) ((struct ruby_layout *)(script)->recipe.layout)
#define OBJECT_HEAD_BYTES 40
#define MAX_NESTED_SCOPES 32
#define MAX_STACK_BYTES (1 << 30)
#define USUAL_STACK_BYTES (1 << 20)
// The index of lines ranks this many instructions directly, and the rest in blocks.
#define DIRECT_RANKS 54
#define DIRECT_RANK_BYTES 48
#define RANK_BLOCK 512
#define RANK_BLOCK_BYTES 80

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

INLINE u64 head_word(struct script_scratch *script, u64 offset)
{
	return *(u64 *)masked((u8 *)script->text, 64, offset);
}

// Copies the head of an object to `text`, and returns its flags.
INLINE u64 load_head(struct script_scratch *script, u64 object)
{
	read_user(script->text, OBJECT_HEAD_BYTES, object);
	return script->text[0];
}

INLINE int is_memo(u64 flags, u32 kind)
{
	return (flags & (RUBY_TYPE_MASK | RUBY_MEMO_MASK << RUBY_USER_SHIFT)) == (RUBY_MEMO | kind << RUBY_USER_SHIFT);
}

GLOBAL int examine_ruby_string(u64 string)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 flags = load_head(script, string);

	// A file may be a pair: as it was named, and its real path.
	if ((flags & RUBY_TYPE_MASK) == RUBY_ARRAY) {
		u64 items = flags & RUBY_STORAGE_FLAG ? string + layout->array_inline : head_word(script, layout->array_pointer);

		excerpt(string, OBJECT_HEAD_BYTES);
		excerpt(items, sizeof(u64));
		string = user_word(items);
		flags = load_head(script, string);
	}
	excerpt(string, OBJECT_HEAD_BYTES);
	if (flags & RUBY_STORAGE_FLAG)
		return examine(head_word(script, layout->string_pointer), head_word(script, layout->string_length));
	return examine(string + layout->string_inline,
		       layout->string_inline_length ? head_word(script, layout->string_inline_length)
						    : flags >> RUBY_STRING_LENGTH_SHIFT & RUBY_STRING_LENGTH_MASK);
}

// Visits what names an iseq. Returns 0 if it is none.
GLOBAL int examine_iseq(u64 iseq)
{
	struct script_scratch *script = this_script();

	if (!script || !is_memo(load_head(script, iseq), RUBY(script)->memo_iseq))
		return 0;

	struct ruby_layout *layout = RUBY(script);
	u64 body = head_word(script, layout->iseq_body);

	if (copy_up_to(script->object, OBJECT_COPY_BYTES, layout->body_bytes, body))
		return 0;

	u64 words = COPIED(u32, script->object, layout->body_words);
	u64 blocks = words > DIRECT_RANKS ? (words - DIRECT_RANKS + RANK_BLOCK - 1) / RANK_BLOCK : 0;

	script->hash = combine(combine(script->hash, COPIED(u64, script->object, layout->body_instructions)), words);
	excerpt(iseq, OBJECT_HEAD_BYTES);
	excerpt(body, layout->body_bytes);
	examine_ruby_string(COPIED(u64, script->object, layout->body_label));
	examine_ruby_string(COPIED(u64, script->object, layout->body_path));
	if (script->is_describing)
		examine_ruby_string(COPIED(u64, script->object, layout->body_base_label));
	examine(COPIED(u64, script->object, layout->body_lines),
		(u64)COPIED(u32, script->object, layout->body_line_count) * layout->line_bytes);
	excerpt(COPIED(u64, script->object, layout->body_line_index),
		blocks ? DIRECT_RANK_BYTES + blocks * RANK_BLOCK_BYTES : (words + 8) / 9 * sizeof(u64));
	excerpt(COPIED(u64, script->object, layout->body_instructions), sizeof(u64));
	return 1;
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

GLOBAL int add_ruby_frame(u64 iseq, u64 found, u32 position, u32 flags)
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

	u64 key = code_key(state, script->hash);

	if (begin_description(script, key, iseq, method)) {
		if (iseq)
			examine_iseq(iseq);
		if (method) {
			excerpt(method, OBJECT_HEAD_BYTES);
			excerpt(definition, layout->definition_bytes);
		}
		// The names of classes and of C methods are too far away to send.
		script->needs_reader = 1;
		send_description();
	}
	add_script_frame(script, key, position, flags);
	return 1;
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

	if (memo->tag == tag)
		add_script_frame(script, memo->value, position, flags);
	else if (add_ruby_frame(iseq, find_ruby_method(scope.method, scope.outer, scope.flags), position, flags))
		*memo = (struct memo){ tag, script->last_key };
	else
		return failure;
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

	// The flag is the whole VM's. A thread that has given up the VM's lock is not "runnable", which is 0.
	u64 heap = user_word(user_word(thread + layout->thread_vm) + layout->vm_heap);

	if (user_word(heap + layout->heap_flags) & layout->heap_is_collecting &&
	    !(user_word(thread + layout->thread_status) & 3))
		state->header.flags |= FLAG_COLLECTING_GARBAGE;
	return 1;
}
