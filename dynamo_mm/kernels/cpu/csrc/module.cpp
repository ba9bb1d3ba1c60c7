// The Python entry points. They take addresses and sizes, which the Python has checked, and so need
// no torch headers. With only Python's limited API, one build survives upgrades of both.
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <new>
#include <numeric>
#include <type_traits>
#include <variant>

#include "jobs.h"
#include "team.h"

namespace {

// Hands out the next argument as whatever type the job's next field has. A double holds any address.
struct Arguments {
  const double* values;
  const int32_t *next, *end;  // places among the values

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    if (next == end) return PyErr_SetString(PyExc_TypeError, "too few arguments"), T{};
    if constexpr (std::is_floating_point_v<T>) return values[*next++];
    else return T(long(values[*next++]));
  }

  Norm norm() { return {*this, *this, *this, *this}; }
  Reach reach() { return {*this, *this, *this, *this, *this}; }
  Routing routing() { return {*this, *this, *this, *this, *this, *this, *this, *this}; }
  Weights weights() {
    return {*this, *this, *this, *this, *this, *this, *this, *this, *this, *this, *this};
  }
};

AttentionJob checked(const AttentionJob& job) {
  for (long i = 0; !PyErr_Occurred() && job.pool && i < job.sequences; ++i) {
    const int32_t* row = job.table + i * job.table_width;
    const long first = job.reach.first_key(std::max(row[2] - row[1], 0));
    bool is_outside = row[2] && (job.reach.stop > row[2] || job.reach.start > row[2] - row[1]);
    for (long b = first / job.block_size; b * job.block_size < row[2]; ++b)
      is_outside |= row[3 + b] < 0 || row[3 + b] >= job.blocks;
    if (is_outside) PyErr_Format(PyExc_IndexError, "a block is outside the pool of %ld", job.blocks);
  }
  return job;
}

template <class Job>
Job checked(const Job& job) {
  for (long i = 0; !PyErr_Occurred() && i < job.sequences; ++i) {
    const int32_t* row = job.table + i * kStateColumns;
    if (row[2] && (row[4] < 0 || std::max(row[3], row[4]) >= job.slots))
      PyErr_Format(PyExc_IndexError, "a slot is outside the pool of %ld", job.slots);
  }
  return job;
}

// In the order of _KINDS in replay.py.
enum Kind { kLinear, kNorm, kAttention, kExperts, kDelta, kMamba, kRows };
using Job = std::variant<LinearJob, NormJob, AttentionJob, ExpertsJob, DeltaJob, MambaJob, RowsJob>;

Job read_job(long kind, Arguments& in) {
  switch (kind) {
    case kLinear:
      return LinearJob{in.weights(), in, in, in.norm(), in, in, in, in, in, in, in, in, in, in};
    case kNorm: return NormJob{in.norm(), in, in, in, in, in, in};
    case kAttention:
      return checked(AttentionJob{in, in, in, in, in, in.norm(), in.norm(), in.norm(), in.reach(),
                                  in, in, in, in, in, in, in, in, in, in, in, in, in, in, in, in,
                                  in, in});
    case kExperts: return ExpertsJob{in.routing(), in, in, in, in, in, in, in, in, in, in, in};
    case kDelta:
      return checked(DeltaJob{in, in, in, in, in, in, in, in, in, in,
                              in, in, in, in, in, in, in, in, in, in});
    case kMamba:
      return checked(MambaJob{in, in, in, in, in, in, in, in, in, in, in, in,
                              in, in, in, in, in, in, in, in, in, in, in});
    default: return RowsJob{in.weights(), in, in, in};
  }
}

void run(const InstructionSet& set, const Job& job) {
  if (auto* own = std::get_if<LinearJob>(&job)) set.linear(*own);
  if (auto* own = std::get_if<NormJob>(&job)) set.norm(*own);
  if (auto* own = std::get_if<AttentionJob>(&job)) set.attention(*own);
  if (auto* own = std::get_if<ExpertsJob>(&job)) set.experts(*own);
  if (auto* own = std::get_if<DeltaJob>(&job)) set.delta(*own);
  if (auto* own = std::get_if<MambaJob>(&job)) set.mamba(*own);
  if (auto* own = std::get_if<RowsJob>(&job)) set.rows(*own);
}

// The weights of the first product among these jobs.
Forecast foresee(const Job* job, const Job* end, long lanes) {
  for (; job < end; ++job)
    if (auto* product = std::get_if<LinearJob>(job))
      return {(const char*)product->weights.panels, product->panels(lanes),
              product->weights.words * 8 * lanes};
  return {};
}

// `read` adds the jobs. None runs unless all of them are in order.
template <class Read>
PyObject* run_all(PyObject* kernels, PyObject* const* args, Py_ssize_t count, Read read) {
  const auto& set = *(const InstructionSet*)PyModule_GetState(kernels);
  PyThreadState* state = nullptr;
  bool out_of_memory = false;
  try {
    std::vector<double> values(count);
    std::vector<int32_t> places(count);
    std::transform(args, args + count, values.begin(), PyFloat_AsDouble);
    std::iota(places.begin(), places.end(), 0);
    Arguments in{values.data(), places.data(), places.data() + count};
    std::vector<Job> jobs;
    if (!PyErr_Occurred()) read(in, jobs);
    if (PyErr_Occurred()) return nullptr;
    state = PyEval_SaveThread();
    for (const Job& job : jobs) {
      Team::mine().forecast = foresee(&job + 1, &jobs.back() + 1, set.lanes);
      run(set, job);
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  if (state) PyEval_RestoreThread(state);
  return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

template <Kind kind>
PyObject* call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return run_all(self, args, count,
                 [](Arguments& in, std::vector<Job>& jobs) { jobs.push_back(read_job(kind, in)); });
}

// Takes a table of values, and the places there of each job's kind and arguments.
PyObject* replay(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return run_all(self, args, count, [](Arguments& given, std::vector<Job>& jobs) {
    for (Arguments in{given, given, given}; in.next != in.end && !PyErr_Occurred();) {
      const long kind = in;
      jobs.push_back(read_job(kind, in));
    }
  });
}

// Adds a namespace of one instruction set's kernels to `sets`.
bool offer(PyObject* sets, const char* name, const InstructionSet& set) {
  static PyMethodDef methods[] = {{"linear", (PyCFunction)call<kLinear>, METH_FASTCALL},
                                  {"rows", (PyCFunction)call<kRows>, METH_FASTCALL},
                                  {"norm", (PyCFunction)call<kNorm>, METH_FASTCALL},
                                  {"attention", (PyCFunction)call<kAttention>, METH_FASTCALL},
                                  {"experts", (PyCFunction)call<kExperts>, METH_FASTCALL},
                                  {"delta", (PyCFunction)call<kDelta>, METH_FASTCALL},
                                  {"mamba", (PyCFunction)call<kMamba>, METH_FASTCALL},
                                  {"replay", (PyCFunction)replay, METH_FASTCALL},
                                  {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, sizeof set, methods};
  PyObject* kernels = PyModule_Create(&definition);
  if (!kernels) return false;
  new (PyModule_GetState(kernels)) InstructionSet(set);
  const bool added = !PyModule_AddIntConstant(kernels, "LANES", set.lanes) &&
                     !PyModule_AddIntConstant(kernels, "LONGEST_SPAN", set.longest_span) &&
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
