// The part of shared.h that is about runtimes whose frames lie on the native stack.
#pragma once

#define CODE_HEAPS 3

struct code_heap {
	u64 start;
	u64 bytes;
	u64 segment_map; // for each segment, how many to go back towards the start of its block
};

// A recipe's layout. It has the addresses of one JVM, so a mapping names its recipe.
struct hotspot_offsets {
	u64 code_start, code_bytes, interpreter_start, interpreter_bytes;
	u64 symbol_mask; // the bits of a symbol's first word that never change
	struct code_heap heaps[CODE_HEAPS];
	u16 segment_shift, block_header_bytes;
	u16 blob_name, blob_header_bytes, blob_frame_words, blob_frame_complete, blob_code;
	u16 has_offsets; // from JDK 23, a blob's parts are offsets from it and not addresses
	u16 nmethod_bytes, compile_id, nmethod_stubs, deopt_handler, deopt_handle_handler, original_pc;
	u16 method_constant, constant_bytes, constant_pool, constant_words, constant_code_bytes, constant_name;
	u16 pool_bytes, pool_holder, pool_file, class_file, class_name, symbol_length, symbol_text;
	u16 padding;
};

// The `owner` of a description. That of an nmethod also has its compile id, in the high half.
enum java_code { JAVA_METHOD, JAVA_STUB, JAVA_NMETHOD };

struct v8_offsets {
	s32 frame_context, frame_function, frame_bytecode, frame_position;
	u32 function_shared, shared_script, shared_number, script_id, map_type, bytecode_data, bytecode_positions;
	u32 shared_type, script_type, bytecode_type;
};

// The bits of a script frame's `flags` from here on say which native frame it stands for: its index,
// or, beyond a miss, ANCHOR_BY_FRAME_POINTER and the low bits of its frame pointer in words.
#define ANCHOR_SHIFT 8
#define ANCHOR_BY_FRAME_POINTER (1 << 23)

// V8's `position` is an offset into the bytecode and, above that, a hash of the block of machine code
// at the frame's address. That tells the code from any that takes its place.
#define NO_POSITION 0xffffff
#define CODE_CHECK_SHIFT 24
#define CODE_CHECK_BYTES 16
