// Frozen models for Python, through the limited C API: ctypes would take longer than a frame.
//
// It takes only arrays that need no conversion. runtime/frozen.py converts the others, and says
// what is wrong with them.
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "../keras_rnn.h"

namespace {

constexpr int kNumpyTypes[] = {NPY_FLOAT32, NPY_FLOAT64, NPY_INT32, NPY_INT64, NPY_BOOL};
// About 50 us. Shorter calls keep the GIL, since getting it back can take 5 ms.
constexpr double kLongCallWork = 2e6;
constexpr char kModelName[] = "keras_rnn_model";

// At exit, Python ends a daemon thread that asks for the GIL by unwinding its stack. That thread
// holds no GIL, so it must leave every object alone.
struct Release {
  void operator()(PyObject* object) const {
    if (Py_IsInitialized()) Py_DECREF(object);
  }
};
using Owned = std::unique_ptr<PyObject, Release>;

// Thrown once Python's exception is set.
struct Raised {};

Owned own(PyObject* object) { return object ? Owned(object) : throw Raised(); }

[[noreturn]] void raise(PyObject* type, const char* message) {
  // A message may quote a file, or be cut within a character.
  PyErr_SetObject(type, own(PyUnicode_DecodeUTF8(message, std::strlen(message), "replace")).get());
  throw Raised();
}

void check(keras_rnn_status status) {
  if (status == KERAS_RNN_OK) return;
  raise(status == KERAS_RNN_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError,
        keras_rnn_error());
}

template <class Function>
PyObject* guarded(Function function) {
  try {
    return function().release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

Owned none() { return own(Py_BuildValue("")); }

template <class Function>
keras_rnn_status without_gil(Function function) {
  PyThreadState* const thread = PyEval_SaveThread();
  const keras_rnn_status status = function();
  PyEval_RestoreThread(thread);  // which keeps errno
  return status;
}

PyArrayObject* as_array(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

// False unless it is a plain array of the port's shape, after `leading` other axes.
bool view(PyObject* object, const keras_rnn_port& port, int leading, keras_rnn_buffer& buffer) {
  if (!PyArray_CheckExact(object)) return false;
  PyArrayObject* const array = as_array(object);
  const int* type = std::find(std::begin(kNumpyTypes), std::end(kNumpyTypes), PyArray_TYPE(array));
  const npy_intp* const shape = PyArray_DIMS(array);
  if (type == std::end(kNumpyTypes) || !PyArray_ISCARRAY_RO(array) ||
      PyArray_NDIM(array) != leading + port.rank ||
      !std::equal(port.shape, port.shape + port.rank, shape + leading)) {
    return false;
  }
  buffer = {PyArray_DATA(array), port.size * shape[0] * (leading > 1 ? shape[1] : 1),
            static_cast<keras_rnn_type>(type - kNumpyTypes)};
  return true;
}

// Without `steps`, it has no time axis.
Owned new_array(const keras_rnn_port& port, npy_intp batch, npy_intp steps,
                keras_rnn_buffer& buffer) {
  npy_intp shape[NPY_MAXDIMS] = {batch, steps};
  const int leading = steps ? 2 : 1;
  std::copy_n(port.shape, port.rank, shape + leading);
  Owned array = own(PyArray_SimpleNew(leading + port.rank, shape, kNumpyTypes[port.type]));
  buffer = {PyArray_DATA(as_array(array.get())), port.size * batch * (steps ? steps : 1),
            port.type};
  return array;
}

keras_rnn_model* model_of(PyObject* capsule) {
  void* const model = PyCapsule_GetPointer(capsule, kModelName);
  return model ? static_cast<keras_rnn_model*>(model) : throw Raised();
}

Owned as_capsule(keras_rnn_model* model) {
  return own(PyCapsule_New(model, kModelName,
                           [](PyObject* capsule) { keras_rnn_model_close(model_of(capsule)); }));
}

// load(is_path, a path or a file's content, instruction set)
PyObject* load(PyObject*, PyObject* arguments) {
  return guarded([&] {
    int is_path;
    const char *source, *set;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "py#s", &is_path, &source, &bytes, &set)) throw Raised();
    if (is_path && std::memchr(source, 0, bytes)) raise(PyExc_ValueError, "embedded null byte");
    keras_rnn_model* model = nullptr;
    const keras_rnn_status status = without_gil([&] {
      return is_path ? keras_rnn_model_open(source, set, &model)
                     : keras_rnn_model_read(source, bytes, set, &model);
    });
    if (status == KERAS_RNN_SYSTEM_ERROR)
      own(PyErr_SetFromErrnoWithFilename(PyExc_OSError, source));
    check(status);
    return as_capsule(model);
  });
}

// part(model, its number)
PyObject* part(PyObject*, PyObject* arguments) {
  return guarded([&] {
    PyObject* capsule;
    long long number;
    if (!PyArg_ParseTuple(arguments, "OL", &capsule, &number)) throw Raised();
    keras_rnn_model* found = nullptr;
    check(keras_rnn_model_part(model_of(capsule), number, &found));
    return as_capsule(found);
  });
}

PyObject* list_ports(keras_rnn_ports ports) {
  Owned list = own(PyList_New(ports.count));
  for (Py_ssize_t i = 0; i < ports.count; ++i) {
    const keras_rnn_port& port = ports.items[i];
    const Owned shape = own(PyTuple_New(port.rank));
    for (Py_ssize_t k = 0; k < port.rank; ++k) {
      PyTuple_SetItem(shape.get(), k, own(PyLong_FromLongLong(port.shape[k])).release());
    }
    Owned item = own(Py_BuildValue("siiO", port.name, port.type, port.has_time, shape.get()));
    PyList_SetItem(list.get(), i, item.release());
  }
  return list.release();
}

PyObject* describe(PyObject*, PyObject* capsule) {
  return guarded([&] {
    const keras_rnn_model_info& info = *keras_rnn_model_describe(model_of(capsule));
    const Owned lists[] = {Owned(list_ports(info.inputs)), Owned(list_ports(info.outputs)),
                           Owned(list_ports(info.stream_inputs)),
                           Owned(list_ports(info.stream_outputs)),
                           Owned(list_ports(info.stream_states))};
    return own(Py_BuildValue(
        "sLz(OOOOO)", info.description, static_cast<long long>(info.stream_delay), info.refusal,
        lists[0].get(), lists[1].get(), lists[2].get(), lists[3].get(), lists[4].get()));
  });
}

PyObject* content(PyObject*, PyObject* capsule) {
  return guarded([&] {
    const keras_rnn_model_info& info = *keras_rnn_model_describe(model_of(capsule));
    return own(
        PyBytes_FromStringAndSize(static_cast<const char*>(info.content), info.content_bytes));
  });
}

// run(model, a tuple of arrays) gives a list, or None if they are not plain or do not fit.
PyObject* run(PyObject*, PyObject* arguments) {
  return guarded([&] {
    PyObject *capsule, *arrays;
    if (!PyArg_ParseTuple(arguments, "OO!", &capsule, &PyTuple_Type, &arrays)) throw Raised();
    const keras_rnn_model* const model = model_of(capsule);
    const keras_rnn_model_info& info = *keras_rnn_model_describe(model);
    const Py_ssize_t taken = info.inputs.count, given = info.outputs.count;
    if (PyTuple_Size(arrays) != taken) return none();
    std::vector<keras_rnn_buffer> buffers(taken + given);
    std::vector<int64_t> steps(taken + given, 1);
    npy_intp batch = 0;
    for (Py_ssize_t i = 0; i < taken; ++i) {
      const keras_rnn_port& port = info.inputs.items[i];
      PyObject* const x = PyTuple_GetItem(arrays, i);
      if (!view(x, port, 1 + port.has_time, buffers[i])) return none();
      if (i > 0 && PyArray_DIM(as_array(x), 0) != batch) return none();
      batch = PyArray_DIM(as_array(x), 0);
      if (port.has_time) steps[i] = PyArray_DIM(as_array(x), 1);
    }
    check(keras_rnn_model_measure(model, steps.data(), &steps[taken]));
    Owned results = own(PyList_New(given));
    for (Py_ssize_t i = 0; i < given; ++i) {
      const keras_rnn_port& port = info.outputs.items[i];
      Owned y = new_array(port, batch, port.has_time ? steps[taken + i] : 0, buffers[taken + i]);
      PyList_SetItem(results.get(), i, y.release());
    }
    check(without_gil([&] {
      return keras_rnn_model_run(model, batch, steps.data(), buffers.data(), taken, &buffers[taken],
                                 given);
    }));
    return results;
  });
}

// What a Python stream holds. Its class has the methods `_prepared` and `_nested`.
class Stream {
 public:
  Stream(PyObject* capsule, npy_intp batch, bool takes_flat, bool gives_flat)
      : info_(*keras_rnn_model_describe(model_of(capsule))),
        batch_(batch),
        takes_flat_(takes_flat),
        gives_flat_(gives_flat),
        inputs_(info_.stream_inputs.count),
        outputs_(info_.stream_outputs.count) {
    const keras_rnn_port* const ports = info_.stream_outputs.items;
    takes_frames_ = info_.stream_period == 1 &&
                    std::all_of(ports, ports + outputs_.size(), [](const keras_rnn_port& port) {
                      return port.frames_per_period == 1;
                    });
    check(
        keras_rnn_stream_create(model_of(capsule), batch, &stream_));  // which keeps `info_` alive
  }

  ~Stream() { keras_rnn_stream_destroy(stream_); }

  // One thread at a time holds this, and with it the whole stream.
  class BusyGuard {
   public:
    explicit BusyGuard(Stream& stream) : is_busy_(stream.is_busy_) {
      if (is_busy_.exchange(true, std::memory_order_acquire)) {
        raise(PyExc_RuntimeError,
              "Another thread is using this stream. Give each thread its own frozen.stream().");
      }
    }
    ~BusyGuard() { is_busy_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool>& is_busy_;
  };

  Owned advance(PyObject* self, PyObject* given, bool is_block) {
    if (!is_block && !takes_frames_) {
      raise(PyExc_ValueError,
            "This model has strides or upsampling along time, so it does not give one frame for "
            "each that it takes. Use stream.run(frames).");
    }
    const bool is_single = inputs_.size() == 1;
    Owned arrays;  // a tuple, which no other thread can change
    if (!is_single && (PyList_Check(given) || PyTuple_Check(given))) {
      arrays = own(PySequence_Tuple(given));
    }
    npy_intp frames = is_block ? 0 : 1;
    if (!takes_flat_ || !(is_single ? take(given, 0, is_block, frames)
                                    : arrays && take_all(arrays.get(), is_block, frames))) {
      arrays = own(PyObject_CallMethod(self, "_prepared", "Oi", given, is_block));
      frames = is_block ? 0 : 1;
      if (!take_all(arrays.get(), is_block, frames)) {
        raise(PyExc_ValueError, "The arrays changed while the stream was reading them.");
      }
    }

    const auto output = [&](Py_ssize_t i) {
      const keras_rnn_port& port = info_.stream_outputs.items[i];
      const bool has_time = is_block && port.has_time;
      return new_array(port, batch_,
                       has_time ? frames / info_.stream_period * port.frames_per_period : 0,
                       outputs_[i]);
    };
    const Py_ssize_t count = outputs_.size();
    const bool is_bare = count == 1 && gives_flat_;
    Owned results = is_bare ? output(0) : own(PyList_New(count));
    for (Py_ssize_t i = 0; !is_bare && i < count; ++i) {
      PyList_SetItem(results.get(), i, output(i).release());
    }
    const auto step = [&] {
      return keras_rnn_stream_run(stream_, frames, inputs_.data(), inputs_.size(), outputs_.data(),
                                  count);
    };
    check(info_.stream_work * frames * batch_ > kLongCallWork ? without_gil(step) : step());
    if (gives_flat_) return results;
    return own(PyObject_CallMethod(self, "_nested", "(O)", results.get()));
  }

  void reset() { keras_rnn_stream_reset(stream_); }

  Owned states() const {
    Owned states = own(PyList_New(info_.stream_states.count));
    for (Py_ssize_t i = 0; i < info_.stream_states.count; ++i) {
      keras_rnn_buffer buffer;
      PyList_SetItem(states.get(), i,
                     new_array(info_.stream_states.items[i], batch_, 0, buffer).release());
      check(keras_rnn_stream_get_state(stream_, i, &buffer));
    }
    return states;
  }

  void assign(PyObject* tuple) {
    for (Py_ssize_t i = 0; i < info_.stream_states.count; ++i) {
      PyObject* const state = PyTuple_GetItem(tuple, i);
      if (!state) throw Raised();
      keras_rnn_buffer buffer;
      if (!view(state, info_.stream_states.items[i], 1, buffer)) {
        raise(PyExc_ValueError, "A state is no plain array of its shape.");
      }
      check(keras_rnn_stream_set_state(stream_, i, &buffer));
    }
  }

 private:
  bool take(PyObject* x, Py_ssize_t i, bool is_block, npy_intp& frames) {
    const keras_rnn_port& port = info_.stream_inputs.items[i];
    const bool has_time = is_block && port.has_time;
    if (!view(x, port, 1 + has_time, inputs_[i]) || PyArray_DIM(as_array(x), 0) != batch_)
      return false;
    if (!has_time) return true;
    if (frames == 0) frames = PyArray_DIM(as_array(x), 1);
    return frames == PyArray_DIM(as_array(x), 1);
  }

  bool take_all(PyObject* tuple, bool is_block, npy_intp& frames) {
    const Py_ssize_t count = inputs_.size();
    bool fits = PyTuple_Check(tuple) && PyTuple_Size(tuple) == count;
    for (Py_ssize_t i = 0; fits && i < count; ++i) {
      fits = take(PyTuple_GetItem(tuple, i), i, is_block, frames);
    }
    return fits;
  }

  const keras_rnn_model_info& info_;
  const npy_intp batch_;
  const bool takes_flat_, gives_flat_;  // one array or a list of them, and nothing nested
  bool takes_frames_;
  std::atomic<bool> is_busy_ = false;
  std::vector<keras_rnn_buffer> inputs_, outputs_;
  keras_rnn_stream* stream_ = nullptr;
};

struct StreamObject {
  PyObject head;
  Stream* stream;
};

Stream*& stream_of(PyObject* self) { return reinterpret_cast<StreamObject*>(self)->stream; }

template <class Use>
PyObject* with_stream(PyObject* self, Use use) {
  return guarded([&] {
    if (!stream_of(self)) raise(PyExc_TypeError, "Make a stream with frozen.stream().");
    const Stream::BusyGuard guard(*stream_of(self));
    return use(*stream_of(self));
  });
}

PyObject* stream_open(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    PyObject* capsule;
    Py_ssize_t batch;
    int takes_flat, gives_flat;
    if (!PyArg_ParseTuple(arguments, "Onpp", &capsule, &batch, &takes_flat, &gives_flat))
      throw Raised();
    if (stream_of(self)) raise(PyExc_TypeError, "This stream is open already.");
    stream_of(self) = new Stream(capsule, batch, takes_flat, gives_flat);
    return none();
  });
}

PyObject* stream_call(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return with_stream(self, [&](Stream& stream) {
    if (PyTuple_Size(arguments) != 1 || (keywords && PyDict_Size(keywords))) {
      raise(PyExc_TypeError, "A stream takes one argument: a frame, or a list or dict of them.");
    }
    return stream.advance(self, PyTuple_GetItem(arguments, 0), false);
  });
}

PyObject* stream_run(PyObject* self, PyObject* frames) {
  return with_stream(self, [&](Stream& stream) { return stream.advance(self, frames, true); });
}

PyObject* stream_reset(PyObject* self, PyObject*) {
  return with_stream(self, [](Stream& stream) { return stream.reset(), none(); });
}

PyObject* stream_read(PyObject* self, PyObject*) {
  return with_stream(self, [](Stream& stream) { return stream.states(); });
}

PyObject* stream_assign(PyObject* self, PyObject* states) {
  return with_stream(self, [&](Stream& stream) { return stream.assign(states), none(); });
}

void stream_free(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  delete stream_of(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyMethodDef stream_methods[] = {
    {"_open", stream_open, METH_VARARGS, nullptr},  {"_run", stream_run, METH_O, nullptr},
    {"_reset", stream_reset, METH_NOARGS, nullptr}, {"_read", stream_read, METH_NOARGS, nullptr},
    {"_assign", stream_assign, METH_O, nullptr},    {},
};
PyType_Slot stream_slots[] = {
    {Py_tp_call, reinterpret_cast<void*>(stream_call)},
    {Py_tp_dealloc, reinterpret_cast<void*>(stream_free)},
    {Py_tp_methods, stream_methods},
    {},
};
PyType_Spec stream_spec = {"keras_rnn.kernel._frozen.Stream", sizeof(StreamObject), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, stream_slots};

PyMethodDef functions[] = {
    {"load", load, METH_VARARGS, nullptr},   {"part", part, METH_VARARGS, nullptr},
    {"describe", describe, METH_O, nullptr}, {"content", content, METH_O, nullptr},
    {"run", run, METH_VARARGS, nullptr},     {},
};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_frozen", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__frozen() {
  import_array();
  return guarded([] {
    Owned module = own(PyModule_Create(&definition));
    if (PyModule_AddObjectRef(module.get(), "Stream", own(PyType_FromSpec(&stream_spec)).get())) {
      throw Raised();
    }
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module.get(), Py_MOD_GIL_NOT_USED);
#endif
    return module;
  });
}
