// Walks the control frames of CRuby.
#pragma once
#include "abi/abi.h"

// Offsets, sizes and masks from scripts/add-layout. What a release lacks is 0.
struct ruby_layout {
	u32 thread_context, thread_vm, thread_status;
	u32 thread_native, native_id; // the pthread_t is in the thread itself if that has no native part
	u32 context_stack, context_stack_words, context_frame, context_thread;
	u32 context_native_top, context_native_bytes;
	u32 frame_bytes, frame_instruction, frame_iseq, frame_environment;
	u32 method_definition, method_called_id, method_owner, specials_method;
	u32 definition_bytes, definition_id, definition_function, definition_serial;
	u32 memo_specials, memo_method, memo_iseq;
	u32 iseq_body, body_bytes, body_words, body_instructions, body_path, body_base_label, body_label;
	u32 body_lines, body_line_count, body_line_index, line_bytes, body_parent, body_attributes;
	u32 string_length, string_pointer, string_inline, string_inline_length;
	u32 array_length, array_pointer, array_inline, table_end, table_entries, last_operator_id;
	u32 class_is_singleton, class_path, class_attached;
	u32 vm_shapes, shape_bytes, shape_name, shape_count, shape_parent;
	u32 vm_heap, heap_flags, heap_is_collecting; // from the code of rb_during_gc
	u32 heap_count, heap_minor_count, old_flags; // of collections, from the code of rb_gc_count; and of an old object
	// The ways to names, which only the configuration of one fork family has.
	u32 symbols_low, symbols_high; // the halves of the address of the variable that holds the table
	u32 block_pointer, block_first_name, class_extension, class_variables, id_class_path, id_attached;
};

// What the flags of a Ruby object mean in every supported release.
#define RUBY_TYPE_MASK 0x1f
#define RUBY_USER_SHIFT 12
#define RUBY_MEMO_MASK 0xf
// Set in a string whose text is elsewhere, and in an array whose items are inside it.
#define RUBY_STORAGE_FLAG (2 << RUBY_USER_SHIFT)
#define RUBY_STRING_LENGTH_SHIFT (RUBY_USER_SHIFT + 2)
#define RUBY_STRING_LENGTH_MASK 0x1f
// The table of symbols is an array of blocks, each with a name and a symbol for this many ids.
#define RUBY_BLOCK_IDS 512
#define RUBY_SYMBOL_ENTRY_BYTES 16
// Below its number, an id that is no operator says what kind of name it is.
#define RUBY_ID_KIND_BITS 4
// The low bits of a method's definition say what kind it is.
#define RUBY_DEFINITION_KIND_MASK 15
enum ruby_type { RUBY_CLASS = 2, RUBY_MODULE = 3, RUBY_STRING = 5, RUBY_ARRAY = 7, RUBY_SYMBOL = 0x14, RUBY_MEMO = 0x1a };

// Of a frame: a method that is written in C, and a `rescue` or `ensure` clause.
enum ruby_frame_flag { RUBY_FRAME_C_METHOD = 2, RUBY_FRAME_RESCUE = 4 };
// Of a stack: the thread runs the garbage collector.
#define RUBY_IS_COLLECTING 1
// Of a description: it has the names of class and method too, and the class is a singleton class.
enum ruby_description_flag { RUBY_HAS_NAMES = 1, RUBY_IS_SINGLETON = 2 };

#ifndef LAYOUT_ONLY
#include "runtimes/ruby/names.h"
#include "runtimes/ruby/yjit.h"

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
// Its whole result if an earlier sample has had this frame's code. The key is then in `last_key`.
#define IS_RECALLED 2

// Only a major collection frees or moves an old object. Until the next, an old method entry's address proves
// which method it is, and so which code it keeps alive.
INLINE u64 lasting_tag_of(struct script_scratch *script, u64 iseq, u64 method)
{
	return combine(hash_pair(RUBY_WALK(script)->epoch, iseq), method) | 1;
}

// The entry of the method that a scope is written in, or 0. Leaves the entry's head in `text`.
GLOBAL u64 find_ruby_method(u64 iseq, u64 method, u64 outer, u64 flags)
{
	struct script_scratch *script = this_script();
	struct ruby_scope scope = { method, outer, flags };
	u64 marks = 0;

	for (int level = 0; script && level < MAX_NESTED_SCOPES; level++) {
		marks |= (scope.flags & SCOPE_KIND_MASK) == SCOPE_EVAL;
		OPAQUE(marks);
		if (scope.method && !marks && recall_key(lasting_tag_of(script, iseq, scope.method)))
			return IS_RECALLED;

		u64 head = scope.method ? load_head(script, scope.method) : 0;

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
INLINE u64 identify_ruby_frame(struct script_scratch *script, u64 iseq, u64 found)
{
	struct ruby_layout *layout = RUBY(script);
	struct ruby_walk *walk = RUBY_WALK(script);
	struct scratch *state = this_cpu();
	u64 method = found & ~IS_EVALUATED, serial = 0, is_old = !(~head_word(script, 0) & layout->old_flags);

	script->hash = combine(0, iseq);
	if (method) {
		u64 definition = head_word(script, layout->method_definition);

		script->hash = combine(combine(script->hash, head_word(script, layout->method_owner)),
				       head_word(script, layout->method_called_id));
		serial = layout->definition_serial ? user_word(definition + layout->definition_serial) : 0;
		script->hash = combine(script->hash, serial ?: definition);
	}
	// No two definitions have the same serial number. Other code is known by its content.
	if (!state || (iseq ? (!serial || found & IS_EVALUATED) && !examine_iseq(script, iseq) : !method))
		return 0;
	if (walk->may_remember && is_old && serial && found == method)
		script->lasting_tag = lasting_tag_of(script, iseq, method);
	walk->iseq = iseq;
	walk->method = method;
	walk->name_flags = walk->class_name = walk->method_name = 0;
	return code_key(state, script->hash);
}

// `code` is the iseq, or 0 for a C method. `owner` is the method entry, if there is one. `names` has the
// strings of its class and, for a C method, of its own name.
GLOBAL int describe_ruby(void)
{
	struct script_scratch *script = this_script();

	if (!script)
		return 0;

	struct ruby_walk *walk = RUBY_WALK(script);

	// Only a frame that forks share has these names sought here.
	if (script->examination == HASH_ALL && walk->method && !find_method_names(script))
		script->is_unshared = 1;
	if (walk->iseq && !examine_iseq(script, walk->iseq))
		script->is_unshared = 1;
	if (walk->class_name)
		examine_ruby_string(walk->class_name);
	if (walk->method_name)
		examine_ruby_string(walk->method_name);
	if (script->examination == HASH_ALL) {
		walk->name_flags |= script->is_unshared ? 0 : RUBY_HAS_NAMES;
		return 0;
	}
	if (walk->method) {
		describe_range(walk->method, OBJECT_HEAD_BYTES);
		describe_range(user_word(walk->method + RUBY(script)->method_definition), RUBY(script)->definition_bytes);
	}
	script->description.flags = walk->name_flags;
	script->description.code = walk->iseq;
	script->description.owner = walk->method;
	script->description.names[0] = walk->class_name;
	script->description.names[1] = walk->method_name;
	// Otherwise the names of classes and of C methods are read from the process.
	script->needs_process |= ~walk->name_flags & RUBY_HAS_NAMES;
	return 0;
}

// A frame's position is the low half of its instruction's address.
GLOBAL int step_ruby(void)
{
	struct script_scratch *script = this_script();
	struct ruby_scope scope;

	if (!script)
		return SCRIPT_UNREADABLE;

	struct ruby_layout *layout = RUBY(script);
	// A frame that is being pushed is visible before all its fields are.
	int failure = RUBY_WALK(script)->is_past_leaf ? SCRIPT_UNREADABLE : SCRIPT_CONTINUE;

	RUBY_WALK(script)->is_past_leaf = 1;
	if (RUBY_WALK(script)->cursor >= RUBY_WALK(script)->end)
		return SCRIPT_WHOLE;

	// Control frames lie side by side, and so do most environments.
	struct window *frames = &script->windows[0], *values = &script->windows[1];
	u64 frame = RUBY_WALK(script)->cursor, position, iseq, environment;

	if (read_through(frames, &position, frame + layout->frame_instruction) ||
	    read_through(frames, &iseq, frame + layout->frame_iseq) ||
	    read_through(frames, &environment, frame + layout->frame_environment))
		return SCRIPT_UNREADABLE;
	RUBY_WALK(script)->cursor += layout->frame_bytes;
	// One that a closure has moved to the heap has no neighbours, and would only displace the others.
	if (RUBY_WALK(script)->end - environment > USUAL_STACK_BYTES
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
		flags = RUBY_FRAME_C_METHOD;
		break;
	case SCOPE_RESCUE:
		flags |= RUBY_FRAME_RESCUE;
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

	u64 found = find_ruby_method(iseq, scope.method, scope.outer, scope.flags);

	if (found == IS_RECALLED) {
		*memo = (struct memo){ tag, script->last_key };
		add_script_frame(script, script->last_key, position, flags);
		return SCRIPT_CONTINUE;
	}

	u64 key = identify_ruby_frame(script, iseq, found);

	if (!key)
		return failure;
	// Evaluated code may take its name from the code around it.
	script->may_share = layout->symbols_low | layout->symbols_high && (scope.flags & SCOPE_KIND_MASK) != SCOPE_EVAL;
	script->memo_tag = tag;
	yield_frame(script, key, position, flags);
	return SCRIPT_CONTINUE;
}

// The low bit of the collector's flags. What is in use while it marks may yet be freed by the same collection.
#define HEAP_IS_MARKING 1

// The count of major collections is in no header. It follows that of minor ones, if both add up to the total.
INLINE void find_ruby_epoch(struct script_scratch *script, struct scratch *state, u64 heap, u64 heap_flags)
{
	struct ruby_layout *layout = RUBY(script);
	u64 total_at = layout->heap_count - layout->heap_minor_count;

	if (!layout->heap_count || copy_up_to(script->text, OBJECT_WORDS_BYTES, total_at + sizeof(u64), heap + layout->heap_minor_count))
		return;

	u64 minor = script->text[0], major = script->text[1];

	if (!minor || !major || minor + major != head_word(script, total_at))
		return;
	RUBY_WALK(script)->epoch = combine(hash_pair(state->header.process_key, heap), major);
	RUBY_WALK(script)->may_remember = !(heap_flags & (layout->heap_is_collecting | HEAP_IS_MARKING));
}

// The walk is that of the thread's present fiber.
GLOBAL int begin_ruby(u64 thread)
{
	struct script_scratch *script = this_script();
	struct scratch *state = this_cpu();

	if (!script || !state)
		return 0;

	struct ruby_layout *layout = RUBY(script);

	if (read_user(script->object, OBJECT_COPY_BYTES, user_word(thread + layout->thread_context)) ||
	    COPIED(u64, script->object, layout->context_thread) != thread ||
	    COPIED(u64, script->object, layout->context_native_top) - state->leaf_stack_pointer >
		    COPIED(u64, script->object, layout->context_native_bytes))
		return 0;
	RUBY_WALK(script)->cursor = COPIED(u64, script->object, layout->context_frame);
	RUBY_WALK(script)->end = COPIED(u64, script->object, layout->context_stack) +
		      COPIED(u64, script->object, layout->context_stack_words) * sizeof(u64);
	// A thread that is starting or ending has no stack.
	if (RUBY_WALK(script)->end - RUBY_WALK(script)->cursor > MAX_STACK_BYTES || !RUBY_WALK(script)->cursor)
		RUBY_WALK(script)->cursor = RUBY_WALK(script)->end;
	RUBY_WALK(script)->vm = user_word(thread + layout->thread_vm);

	// The flag is the whole VM's. A thread that has given up the VM's lock is not "runnable", which is 0.
	u64 heap = user_word(RUBY_WALK(script)->vm + layout->vm_heap), heap_flags = user_word(heap + layout->heap_flags);

	if (heap_flags & layout->heap_is_collecting && !(user_word(thread + layout->thread_status) & 3))
		script->stack_flags = RUBY_IS_COLLECTING;
	find_ruby_epoch(script, state, heap, heap_flags);
	return 1;
}

RUNTIME(ruby) = { .begin = begin_ruby, .step = step_ruby, .unwind = unwind_yjit, .describe = describe_ruby };
#endif
