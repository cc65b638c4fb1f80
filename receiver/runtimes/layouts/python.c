// Prints the layout of the CPython whose headers it is compiled against. See scripts/add-layout.
#define Py_BUILD_CORE 1
#include <Python.h>

#include <frameobject.h>
#include <stddef.h>
#include <stdio.h>

#define SINCE(minor) (PY_MINOR_VERSION >= (minor))

#if SINCE(11)
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_moduleobject.h>
#include <internal/pycore_runtime.h>
#endif
#if SINCE(14)
#include <internal/pycore_interpframe_structs.h>
#endif

#define VALUE(name, value) printf("%s %zu\n", #name, (size_t)(value))
#define FIELD(name, type, field) VALUE(name, offsetof(type, field))
#define STATE_MASK(name, field, ones)                                                              \
	do {                                                                                       \
		PyASCIIObject string;                                                              \
		unsigned mask;                                                                     \
		memset(&string, 0, sizeof string);                                                 \
		string.state.field = ones;                                                         \
		memcpy(&mask, &string.state, sizeof mask);                                         \
		VALUE(name, mask);                                                                 \
	} while (0)
// Where in its `_Py_DebugOffsets` a process publishes this value.
#define PUBLISHED(name, field) VALUE(published.name, offsetof(_Py_DebugOffsets, field))

static void print_objects(void)
{
	FIELD(object_type, PyObject, ob_type);
	FIELD(type_name, PyTypeObject, tp_name);
	FIELD(type_basic_size, PyTypeObject, tp_basicsize);
	FIELD(bytes_length, PyVarObject, ob_size);
	FIELD(bytes_data, PyBytesObject, ob_sval);
	FIELD(string_length, PyASCIIObject, length);
	FIELD(string_state, PyASCIIObject, state);
	VALUE(string_ascii_data, sizeof(PyASCIIObject));
	VALUE(string_wide_data, sizeof(PyCompactUnicodeObject));
	STATE_MASK(string_width_unit, kind, 1);
	STATE_MASK(string_is_compact, compact, 1);
	STATE_MASK(string_is_ascii, ascii, 1);
	FIELD(thread_id, PyThreadState, thread_id);
	FIELD(code_file, PyCodeObject, co_filename);
	FIELD(code_first_line, PyCodeObject, co_firstlineno);
#if SINCE(10)
	FIELD(code_lines, PyCodeObject, co_linetable);
#else
	FIELD(code_lines, PyCodeObject, co_lnotab);
#endif
}

static void print_frames(void)
{
#if SINCE(11)
	VALUE(frame_bytes, offsetof(_PyInterpreterFrame, localsplus));
	FIELD(frame_previous, _PyInterpreterFrame, previous);
	FIELD(frame_owner, _PyInterpreterFrame, owner);
	VALUE(generator_owner, FRAME_OWNED_BY_GENERATOR);
	VALUE(shim_owner, FRAME_OWNED_BY_FRAME_OBJECT + 1);
	VALUE(code_bytes, offsetof(PyCodeObject, co_code_adaptive));
	FIELD(code_name, PyCodeObject, co_qualname);
	FIELD(code_first_traceable, PyCodeObject, _co_firsttraceable);
#else
	FIELD(thread_frame, PyThreadState, frame);
	VALUE(frame_bytes, offsetof(PyFrameObject, f_lineno));
	FIELD(frame_previous, PyFrameObject, f_back);
	FIELD(frame_code, PyFrameObject, f_code);
	FIELD(frame_instruction, PyFrameObject, f_lasti);
	VALUE(instruction_unit, SINCE(10) ? sizeof(_Py_CODEUNIT) : 1);
	FIELD(frame_locals, PyFrameObject, f_localsplus);
	VALUE(code_bytes, sizeof(PyCodeObject));
	FIELD(code_name, PyCodeObject, co_name);
	FIELD(code_argument_count, PyCodeObject, co_argcount);
	FIELD(code_local_count, PyCodeObject, co_nlocals);
	FIELD(code_local_names, PyCodeObject, co_varnames);
	FIELD(code_cell_names, PyCodeObject, co_cellvars);
	FIELD(code_cell_arguments, PyCodeObject, co_cell2arg);
	FIELD(cell_value, PyCellObject, ob_ref);
	FIELD(tuple_items, PyTupleObject, ob_item);
	FIELD(type_flags, PyTypeObject, tp_flags);
	VALUE(type_is_metaclass, Py_TPFLAGS_TYPE_SUBCLASS);
#endif

#if SINCE(13)
	FIELD(thread_frame, PyThreadState, current_frame);
	FIELD(frame_code, _PyInterpreterFrame, f_executable);
	FIELD(frame_instruction, _PyInterpreterFrame, instr_ptr);
#elif SINCE(11)
	FIELD(thread_cframe, PyThreadState, cframe);
	FIELD(thread_frame, _PyCFrame, current_frame);
	FIELD(cframe_previous, _PyCFrame, previous);
	FIELD(frame_code, _PyInterpreterFrame, f_code);
	FIELD(frame_instruction, _PyInterpreterFrame, prev_instr);
#endif

#if SINCE(12) && !SINCE(13)
	FIELD(thread_stack_chunk, PyThreadState, datastack_chunk);
	FIELD(thread_stack_top, PyThreadState, datastack_top);
	FIELD(thread_exception, PyThreadState, exc_info);
	FIELD(exception_previous, _PyErr_StackItem, previous_item);
	VALUE(exception_to_frame, offsetof(PyGenObject, gi_iframe) - offsetof(PyGenObject, gi_exc_state));
	FIELD(code_frame_words, PyCodeObject, co_framesize);
#endif
#if SINCE(12)
	FIELD(code_version, PyCodeObject, co_version);
	FIELD(interpreter_next, PyInterpreterState, next);
	FIELD(interpreter_threads, PyInterpreterState, threads.head);
#elif SINCE(11)
	FIELD(frame_is_entry, _PyInterpreterFrame, is_entry);
#endif
#if SINCE(14) && defined(Py_GIL_DISABLED)
	FIELD(frame_copy_index, _PyInterpreterFrame, tlbc_index);
	FIELD(code_copies, PyCodeObject, co_tlbc);
	FIELD(copies_items, _PyCodeArray, entries);
#endif
#if SINCE(15)
	FIELD(thread_base_frame, PyThreadState, base_frame);
#endif
}

// What leads to asyncio's tasks, and from each to the coroutines that it awaits.
static void print_tasks(void)
{
#if SINCE(11)
	VALUE(tasks.object_bytes, sizeof(PyObject));
	FIELD(tasks.runtime_interpreters, _PyRuntimeState, interpreters.head);
	FIELD(tasks.module_dict, PyModuleObject, md_dict);
	FIELD(tasks.module_state, PyModuleObject, md_state);
	FIELD(tasks.dict_keys, PyDictObject, ma_keys);
	FIELD(tasks.dict_values, PyDictObject, ma_values);
	FIELD(tasks.keys_index_shift, PyDictKeysObject, dk_log2_index_bytes);
	FIELD(tasks.keys_kind, PyDictKeysObject, dk_kind);
	FIELD(tasks.keys_count, PyDictKeysObject, dk_nentries);
	FIELD(tasks.keys_indices, PyDictKeysObject, dk_indices);
	FIELD(tasks.values_items, PyDictValues, values);
	FIELD(tasks.type_keys, PyHeapTypeObject, ht_cached_keys);
	FIELD(tasks.set_mask, PySetObject, mask);
	FIELD(tasks.set_table, PySetObject, table);
	FIELD(tasks.reference_object, PyWeakReference, wr_object);
	FIELD(tasks.generator_frame, PyGenObject, gi_iframe);
	FIELD(tasks.generator_state, PyGenObject, gi_frame_state);
	VALUE(tasks.state_created, (unsigned char)FRAME_CREATED);
	VALUE(tasks.state_executing, (unsigned char)FRAME_EXECUTING);
#endif
#if SINCE(12)
	FIELD(tasks.interpreter_modules, PyInterpreterState, imports.modules);
#elif SINCE(11)
	FIELD(tasks.interpreter_modules, PyInterpreterState, modules);
#endif
#if SINCE(14)
	FIELD(tasks.frame_stack_pointer, _PyInterpreterFrame, stackpointer);
#elif SINCE(11)
	FIELD(tasks.frame_stack_top, _PyInterpreterFrame, stacktop);
#endif
}

static void print_published(void)
{
#if SINCE(13)
	PUBLISHED(thread_id, thread_state.thread_id);
	PUBLISHED(thread_frame, thread_state.current_frame);
	PUBLISHED(interpreter_next, interpreter_state.next);
	PUBLISHED(interpreter_threads, interpreter_state.threads_head);
	PUBLISHED(frame_bytes, interpreter_frame.localsplus);
	PUBLISHED(frame_previous, interpreter_frame.previous);
	PUBLISHED(frame_code, interpreter_frame.executable);
	PUBLISHED(frame_instruction, interpreter_frame.instr_ptr);
	PUBLISHED(frame_owner, interpreter_frame.owner);
	PUBLISHED(code_bytes, code_object.co_code_adaptive);
	PUBLISHED(code_name, code_object.qualname);
	PUBLISHED(code_file, code_object.filename);
	PUBLISHED(code_lines, code_object.linetable);
	PUBLISHED(code_first_line, code_object.firstlineno);
	PUBLISHED(object_type, pyobject.ob_type);
	PUBLISHED(type_name, type_object.tp_name);
	PUBLISHED(bytes_length, bytes_object.ob_size);
	PUBLISHED(bytes_data, bytes_object.ob_sval);
	PUBLISHED(string_length, unicode_object.length);
	PUBLISHED(string_state, unicode_object.state);
	PUBLISHED(string_ascii_data, unicode_object.asciiobject_size);
	PUBLISHED(tasks.runtime_interpreters, runtime_state.interpreters_head);
	PUBLISHED(tasks.interpreter_modules, interpreter_state.imports_modules);
#endif
#if SINCE(14)
	PUBLISHED(tasks.generator_frame, gen_object.gi_iframe);
	PUBLISHED(tasks.generator_state, gen_object.gi_frame_state);
	PUBLISHED(tasks.frame_stack_pointer, interpreter_frame.stackpointer);
#endif
#if SINCE(14) && defined(Py_GIL_DISABLED)
	PUBLISHED(frame_copy_index, interpreter_frame.tlbc_index);
	PUBLISHED(code_copies, code_object.co_tlbc);
#endif
}

int main(void)
{
	print_objects();
	print_frames();
	print_tasks();
	print_published();
}
