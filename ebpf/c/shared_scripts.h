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
	u32 thread_id, thread_cframe, cframe_previous, thread_frame, thread_base_frame;
	u32 thread_stack_chunk, thread_stack_top, thread_exception, exception_previous, exception_to_frame, code_frame_words;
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
	// The ways to names, which only the recipe of one fork family has.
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

#define MAX_HOPS 3
#define THREAD_PATHS 4
#define LAYOUT_WORDS 68

// From the thread pointer to the interpreter's state for that thread: add a hop, load, repeat.
struct thread_path {
	s32 hop[MAX_HOPS];
	u32 length;
};

// All that a walk needs. One that holds no address can be tried on every process of an executable.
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

// From Python 3.11 each call of the eval loop keeps a record on the native stack. The first frame's `flags`
// say how many words above the stack pointer the innermost record is, and the frame pointer. 0 is unknown,
// and the highest number stands for any beyond it too.
#define RECORD_DISTANCE_SHIFT 8
#define FRAME_DISTANCE_SHIFT 20
#define MAX_DISTANCE_WORDS 0xfff

struct script_frame {
	// Stands for one piece of code in one process, never for its successor at the same address.
	// Or for all code with the same names and lines in the forked processes of one family.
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

enum description_flag {
	// Ruby: the excerpts have the names of class and method too.
	DESCRIPTION_HAS_NAMES = 1,
	DESCRIPTION_IS_SINGLETON = 2,
};

// Precedes the first sample with this key. Followed by `length` bytes of excerpts: the memory
// that names the code, as it was at that moment.
struct description_header {
	u16 kind;
	u8 is_from_probes; // then `code` and `owner` are the texts of its name and its file
	u8 flags;
	u32 length;
	u64 key;
	u64 code;  // Python: the code object. Ruby: the iseq, or 0 for a C method
	u64 owner; // Python before 3.11: the name of the class. Ruby: the method entry. May be 0
	u64 class_name, method_name; // Ruby's strings, or 0 for an anonymous class and for an iseq
};
