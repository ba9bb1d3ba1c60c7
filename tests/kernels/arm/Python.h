// As much of Python as module.cpp uses, so that it runs unchanged in a small program.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

struct PyObject;
using Py_ssize_t = long;
using PyCFunction = PyObject* (*)(PyObject*, PyObject*);
using PyThreadState = void;
enum { METH_NOARGS, METH_FASTCALL, PyModuleDef_HEAD_INIT };

struct PyMethodDef {
  const char* name;
  PyCFunction function;
  int flags;
  const char* doc;
};

struct PyModuleDef {
  int head;
  const char *name, *doc;
  Py_ssize_t size;
  PyMethodDef* methods;
};

// A number, a module or a dict.
struct PyObject {
  std::string text;
  PyModuleDef* definition;
  void* state;
  std::vector<std::pair<std::string, PyObject*>> items;
};

inline std::string raised;
inline const char *PyExc_TypeError = "TypeError", *PyExc_IndexError = "IndexError";

inline bool PyErr_Occurred() { return !raised.empty(); }
inline PyObject* PyErr_Format(const char* kind, const char* format, auto... values) {
  char message[256];
  snprintf(message, sizeof message, format, values...);
  raised = std::string(kind) + " " + message;
  return nullptr;
}
inline void PyErr_SetString(const char* kind, const char* text) { PyErr_Format(kind, "%s", text); }
inline PyObject* PyErr_NoMemory() { return PyErr_Format("MemoryError", "%s", ""); }

inline double PyFloat_AsDouble(PyObject* number) { return std::stod(number->text); }
inline PyThreadState* PyEval_SaveThread() { return nullptr; }
inline void PyEval_RestoreThread(PyThreadState*) {}

inline PyObject* PyDict_New() { return new PyObject; }
inline int PyDict_SetItemString(PyObject* dict, const char* key, PyObject* value) {
  return dict->items.emplace_back(key, value), 0;
}
inline PyObject* PyModule_Create(PyModuleDef* of) { return new PyObject{"", of, malloc(of->size)}; }
inline void* PyModule_GetState(PyObject* module) { return module->state; }
inline int PyModule_AddIntConstant(PyObject* module, const char* name, long value) {
  return PyDict_SetItemString(module, name, new PyObject{std::to_string(value)});
}

#define Py_NewRef(object) nullptr
#define Py_DECREF(object)
#define Py_CLEAR(object) object = nullptr
#define PyMODINIT_FUNC PyObject*
