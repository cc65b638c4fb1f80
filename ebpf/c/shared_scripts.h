// The part of shared.h that is about interpreters.
#pragma once

#define MAX_SCRIPT_FRAMES 1024

enum language { LANGUAGE_PYTHON = 1, LANGUAGE_RUBY, LANGUAGE_JAVA, LANGUAGE_JAVASCRIPT };

// How the walk of an interpreter's own stack ended.
enum script_outcome {
	SCRIPT_NO_INTERPRETER, // the kernel knows of none in this process
	SCRIPT_NO_THREAD,      // no path leads to a state for this thread
	SCRIPT_CONTINUE,
	SCRIPT_WHOLE,
	SCRIPT_TOO_DEEP,
	SCRIPT_UNREADABLE,
	SCRIPT_NO_ROOT, // probes have seen only the later calls
};

// A layout is offsets, sizes and masks from scripts/add-layout. What a release lacks is 0.
struct python_layout {
	u32 thread_id, thread_cframe, thread_frame, thread_base_frame;
	u32 frame_bytes, frame_previous, frame_code, frame_instruction, frame_locals;
	u32 frame_owner, frame_is_entry, frame_copy_index, generator_owner, shim_owner;
	u32 instruction_unit; // 0 where a frame holds a pointer, not an index
	u32 code_bytes, code_name, code_file, code_lines, code_first_line, code_first_traceable;
	u32 code_version, code_copies, copies_items;
	u32 code_argument_count, code_local_count, code_local_names, code_cell_names, code_cell_arguments;
	u32 object_type, type_name, type_basic_size, type_flags, type_is_metaclass;
	u32 cell_value, tuple_items, bytes_length, bytes_data;
	u32 string_length, string_state, string_ascii_data, string_wide_data;
	u32 string_width_unit, string_is_compact, string_is_ascii;
};

struct ruby_layout {
	u32 thread_context, thread_vm, thread_status;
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
};

// What the flags of a Ruby object mean in every supported release.
#define RUBY_TYPE_MASK 0x1f
#define RUBY_USER_SHIFT 12
#define RUBY_MEMO_MASK 0xf
// Set in a string whose text is elsewhere, and in an array whose items are inside it.
#define RUBY_STORAGE_FLAG (2 << RUBY_USER_SHIFT)
#define RUBY_STRING_LENGTH_SHIFT (RUBY_USER_SHIFT + 2)
#define RUBY_STRING_LENGTH_MASK 0x1f
enum ruby_type { RUBY_CLASS = 2, RUBY_MODULE = 3, RUBY_STRING = 5, RUBY_ARRAY = 7, RUBY_SYMBOL = 0x14, RUBY_MEMO = 0x1a };

#define MAX_HOPS 3
#define THREAD_PATHS 4
#define LAYOUT_WORDS 60

// From the thread pointer to the interpreter's state for that thread: add a hop, load, repeat.
struct thread_path {
	s32 hop[MAX_HOPS];
	u32 length;
};

// All that a walk needs. It holds no address, so it serves every process of an executable.
struct recipe {
	u64 key;
	u32 language;
	u32 layout_id;
	struct thread_path paths[THREAD_PATHS];
	u32 layout[LAYOUT_WORDS];
};

// In the table store, a recipe's key is this and the low bits of the full key.
#define KEY_RECIPE 0xc0000000

enum script_flag {
	// The outermost frame that one call of the eval loop runs.
	SCRIPT_ENTRY = 1,
	// A Ruby method that is written in C.
	SCRIPT_C_METHOD = 2,
	SCRIPT_RESCUE = 4,
	// V8: no frame. The key is the address that the leaf returns to if it has no frame of its own.
	SCRIPT_RETURN_ADDRESS = 8,
	// V8: the collector is moving the frame's function.
	SCRIPT_IS_MOVING = 16,
};

struct script_frame {
	// Stands for one piece of code in one process, never for its successor at the same address.
	// 0 in a frame that is there only for its flags.
	u64 key;
	// Python: bytes into the bytecode. Ruby: the low half of the instruction's address.
	// Java: bytes into the bytecode, or into the nmethod.
	u32 position;
	u32 flags;
};

// Precedes the sample with the same `cpu` and `time`. Followed by the frames, leaf first.
struct script_header {
	u16 kind;
	u16 cpu;
	u32 count;
	u64 time;
};

#define DESCRIPTION_BYTES 8192
#define EXCERPT_BYTES 2048
// Of `struct bucket`, each entry the key of code that has been described, or of an executable.
#define KNOWN_KEY_BUCKETS 4096

// Followed by `length` bytes of the process's memory, padded to a whole word.
struct excerpt_header {
	u64 address;
	u64 length;
};

// Precedes the first sample with this key. Followed by `length` bytes of excerpts: the memory
// that names the code, as it was at that moment.
struct description_header {
	u16 kind;
	u16 is_from_probes; // then `code` and `owner` are the texts of its name and its file
	u32 length;
	u64 key;
	u64 code;  // Python: the code object. Ruby: the iseq, or 0 for a C method
	u64 owner; // Python before 3.11: the name of the class. Ruby: the method entry. May be 0
};
