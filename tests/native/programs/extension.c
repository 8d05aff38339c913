// A Python extension. Each function leaks if its argument is true.
#include <Python.h>

static void* volatile escaped;

static PyObject* forward(PyObject* module, PyObject* leaks) {
    escaped = PyMem_Malloc(400);  // the buffer's line
    if (leaks != Py_True) PyMem_Free(escaped);
    Py_RETURN_NONE;
}

static PyObject* loss(PyObject* module, PyObject* leaks) {
    PyObject* value = PyBytes_FromStringAndSize(NULL, 200);  // the object's line
    if (leaks == Py_True) Py_INCREF(value);
    return value;
}

static PyObject* call(PyObject* module, PyObject* callback) {
    PyObject* result = PyObject_CallNoArgs(callback);
    escaped = result;
    return result;
}

static PyMethodDef methods[] = {{"forward", forward, METH_O}, {"loss", loss, METH_O}, {"call", call, METH_O}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension", NULL, -1, methods};

PyMODINIT_FUNC PyInit_extension(void) { return PyModule_Create(&definition); }
