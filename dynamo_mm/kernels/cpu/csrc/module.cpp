// The Python entry points. They take addresses and sizes, which the Python has checked, and so need
// no torch headers. With only Python's limited API, one build survives upgrades of both.
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <new>
#include <type_traits>

#include "jobs.h"

namespace {

// Hands out the next argument as whatever type the job's next field has.
struct Arguments {
  PyObject* const* next;
  PyObject* const* end;

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    if (next == end) return PyErr_SetString(PyExc_TypeError, "too few arguments"), T{};
    if constexpr (std::is_floating_point_v<T>) return PyFloat_AsDouble(*next++);
    else return T(PyLong_AsLong(*next++));
  }

  Norm norm() { return {*this, *this, *this, *this}; }
  Reach reach() { return {*this, *this, *this, *this, *this}; }
  Routing routing() { return {*this, *this, *this, *this, *this, *this, *this, *this}; }
  Weights weights() {
    return {*this, *this, *this, *this, *this, *this, *this, *this, *this, *this, *this};
  }
};

const InstructionSet& set_of(PyObject* kernels) {
  return *(const InstructionSet*)PyModule_GetState(kernels);
}

template <class Job>
PyObject* run(void (*kernel)(const Job&), const Job& job) {
  if (PyErr_Occurred()) return nullptr;
  bool out_of_memory = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    kernel(job);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

PyObject* linear(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  return run(set_of(self).linear,
             {in.weights(), in, in, in.norm(), in, in, in, in, in, in, in, in, in, in});
}

PyObject* rows(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  return run(set_of(self).rows, {in.weights(), in, in, in});
}

PyObject* norm(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  return run(set_of(self).norm, {in.norm(), in, in, in, in, in, in});
}

PyObject* experts(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  return run(set_of(self).experts, {in.routing(), in, in, in, in, in, in, in, in, in, in, in});
}

bool blocks_are_in_pool(const AttentionJob& job) {
  for (long i = 0; i < job.sequences; ++i) {
    const int32_t* row = job.table + i * job.table_width;
    const long first = job.reach.first_key(std::max(row[2] - row[1], 0));
    if (row[2] && (job.reach.stop > row[2] || job.reach.start > row[2] - row[1])) return false;
    for (long b = first / job.block_size; b * job.block_size < row[2]; ++b)
      if (row[3 + b] < 0 || row[3 + b] >= job.blocks) return false;
  }
  return true;
}

PyObject* attention(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  const AttentionJob job{in, in, in, in, in, in.norm(), in.norm(), in.norm(), in.reach(),
                         in, in, in, in, in, in, in, in, in, in, in, in, in, in, in, in, in, in};
  if (!PyErr_Occurred() && job.pool && !blocks_are_in_pool(job))
    return PyErr_Format(PyExc_IndexError, "a block is outside the pool of %ld", job.blocks);
  return run(set_of(self).attention, job);
}

template <class Job>
PyObject* run_on_states(void (*kernel)(const Job&), const Job& job) {
  for (long i = 0; !PyErr_Occurred() && i < job.sequences; ++i) {
    const int32_t* row = job.table + i * kStateColumns;
    if (row[2] && (row[4] < 0 || std::max(row[3], row[4]) >= job.slots))
      return PyErr_Format(PyExc_IndexError, "a slot is outside the pool of %ld", job.slots);
  }
  return run(kernel, job);
}

PyObject* delta(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  return run_on_states(set_of(self).delta, {in, in, in, in, in, in, in, in, in, in,
                                            in, in, in, in, in, in, in, in, in, in});
}

PyObject* mamba(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Arguments in{args, args + count};
  return run_on_states(set_of(self).mamba, {in, in, in, in, in, in, in, in, in, in, in, in,
                                            in, in, in, in, in, in, in, in, in, in, in});
}

// Adds a namespace of one instruction set's kernels to `sets`.
bool offer(PyObject* sets, const char* name, const InstructionSet& set) {
  static PyMethodDef methods[] = {{"linear", (PyCFunction)linear, METH_FASTCALL},
                                  {"rows", (PyCFunction)rows, METH_FASTCALL},
                                  {"norm", (PyCFunction)norm, METH_FASTCALL},
                                  {"attention", (PyCFunction)attention, METH_FASTCALL},
                                  {"experts", (PyCFunction)experts, METH_FASTCALL},
                                  {"delta", (PyCFunction)delta, METH_FASTCALL},
                                  {"mamba", (PyCFunction)mamba, METH_FASTCALL},
                                  {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, sizeof set, methods};
  PyObject* kernels = PyModule_Create(&definition);
  if (!kernels) return false;
  new (PyModule_GetState(kernels)) InstructionSet(set);
  const bool added = !PyModule_AddIntConstant(kernels, "LANES", set.lanes) &&
                     !PyModule_AddIntConstant(kernels, "LONGEST_INT4_SPAN", set.longest_int4_span) &&
                     !PyDict_SetItemString(sets, name, kernels);
  Py_DECREF(kernels);
  return added;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* sets = PyDict_New();
  for (const auto [name, set] : runnable_sets())
    if (sets && !offer(sets, name, *set)) Py_CLEAR(sets);
  return sets;
}

PyMethodDef kMethods[] = {{"instruction_sets", instruction_sets, METH_NOARGS,
                           "The kernels that this processor can run, by name, fastest first."},
                          {}};
PyModuleDef kModule = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, kMethods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&kModule); }
