// A C extension that runs a source text in a subinterpreter, on the same thread.
#include <Python.h>

static PyObject *nested_run(PyObject *module, PyObject *source)
{
	const char *text = PyUnicode_AsUTF8(source);
	PyThreadState *outer = PyThreadState_Get(), *inner = Py_NewInterpreter();
	int status = PyRun_SimpleString(text);

	Py_EndInterpreter(inner);
	PyThreadState_Swap(outer);
	return PyLong_FromLong(status);
}

static PyMethodDef methods[] = { { "run", nested_run, METH_O }, { 0 } };
static PyModuleDef definition = { PyModuleDef_HEAD_INIT, "nested", NULL, -1, methods };

PyMODINIT_FUNC PyInit_nested(void)
{
	return PyModule_Create(&definition);
}
