// A C extension that calls back into Python.
#include <Python.h>

static PyObject *relay_call(PyObject *module, PyObject *callback)
{
	PyObject *result = PyObject_CallObject(callback, NULL);

	__asm__ volatile("");
	return result;
}

static PyMethodDef methods[] = { { "call", relay_call, METH_O }, { 0 } };
static PyModuleDef definition = { PyModuleDef_HEAD_INIT, "relay", NULL, -1, methods };

PyMODINIT_FUNC PyInit_relay(void)
{
	return PyModule_Create(&definition);
}
