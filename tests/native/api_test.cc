// The C API refuses whatever would make the kernel touch memory that is not there.
#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

#include "check.h"
#include "frozen/model.h"
#include "keras_rnn.h"

namespace keras_rnn {

KERAS_RNN_DECLARE_TARGET(tested)

// In place of kernel.cc, which chooses among several builds.
std::vector<std::string_view> instruction_sets() { return {"tested"}; }

template <class Real>
const Kernel<Real>* find_kernel(std::string_view cell, std::string_view instruction_set) {
  return instruction_set == "tested" ? tested::find_cell<Real>(cell) : nullptr;
}
template const Kernel<float>* find_kernel(std::string_view, std::string_view);
template const Kernel<double>* find_kernel(std::string_view, std::string_view);

template <class Real>
Interpreter<Real> find_interpreter(std::string_view instruction_set) {
  return instruction_set == "tested" ? tested::interpret<Real> : nullptr;
}
template Interpreter<float> find_interpreter(std::string_view);
template Interpreter<double> find_interpreter(std::string_view);

template <class Real>
EngineMaker<Real> find_engine(std::string_view instruction_set) {
  return instruction_set == "tested" ? tested::make_engine<Real> : nullptr;
}
template EngineMaker<float> find_engine(std::string_view);
template EngineMaker<double> find_engine(std::string_view);

}  // namespace keras_rnn

namespace {

using Shape = std::vector<int64_t>;

// A simple RNN in which every number is 0.5. Each array has just its size, for the sanitizers.
struct Case {
  Case(int64_t batch, int64_t steps, int64_t features, int64_t units) {
    problem = {"rnn", "tanh", "linear", "tested", 8,  0,  0,  2, {},
               1,     &state, {},       {},       {}, {}, {}, {}};
    problem.x = array({batch, steps, features});
    state = array({batch, units});
    problem.kernel = array({features, units});
    problem.recurrent_kernel = array({units, units});
    problem.bias = array({units});
    keras_rnn_sizes sizes;
    CHECK(keras_rnn_measure(&problem, &sizes) == KERAS_RNN_OK, "%s", keras_rnn_error());
    final_state = array({batch, units});
    d_state = array({batch, units});
    results = {array({batch, steps, units}), &final_state, array({sizes.saved_bytes}, 1)};
    gradients = {results.outputs,
                 results.saved,
                 array({batch, steps, units}),
                 &state,
                 array({batch, steps, features}),
                 &d_state,
                 array({features, units}),
                 array({units, units}),
                 array({units})};
  }

  ~Case() {
    for (void* handle : handles) keras_rnn_release(handle);
  }

  keras_rnn_array array(const Shape& shape, size_t bytes = sizeof(double)) {
    for (int64_t size : shape) bytes *= size;
    void* data = nullptr;
    if (bytes) handles.push_back(keras_rnn_allocate(bytes, &data));
    for (size_t i = 0; i < bytes / sizeof(double); ++i) static_cast<double*>(data)[i] = 0.5;
    return {data, shapes.emplace_back(shape).data(), static_cast<int64_t>(shape.size())};
  }

  keras_rnn_status run() const {
    const keras_rnn_status status = keras_rnn_forward(&problem, &results);
    return status == KERAS_RNN_OK ? keras_rnn_backward(&problem, &gradients) : status;
  }

  std::vector<keras_rnn_array*> arrays() {
    return {&problem.x,          &state,
            &problem.kernel,     &problem.recurrent_kernel,
            &problem.bias,       &final_state,
            &results.outputs,    &gradients.outputs,
            &gradients.d_x,      &d_state,
            &gradients.d_kernel, &gradients.d_recurrent_kernel,
            &gradients.d_bias,   &gradients.d_outputs};
  }

  keras_rnn_problem problem;
  keras_rnn_results results;
  keras_rnn_gradients gradients;
  keras_rnn_array state, final_state, d_state;
  std::deque<Shape> shapes;
  std::vector<void*> handles;
};

}  // namespace

void test_api() {
  Case good(2, 1, 3, 4);
  CHECK(good.run() == KERAS_RNN_OK, "%s", keras_rnn_error());
  const double h = *static_cast<double*>(good.final_state.data);
  CHECK(std::abs(h - std::tanh(0.25 * (3 + 4) + 0.5)) < 1e-12, "%g", h);

  for (keras_rnn_array* array : good.arrays()) {
    const keras_rnn_array right = *array;
    for (int64_t axis = 0; axis < right.rank; ++axis) {
      for (int64_t size : {right.shape[axis] + 1, int64_t{-1}, INT64_MAX}) {
        Shape shape(right.shape, right.shape + right.rank);
        shape[axis] = size;
        array->shape = shape.data();
        CHECK(good.run() != KERAS_RNN_OK, "axis %d", static_cast<int>(axis));
      }
    }
    *array = {nullptr, right.shape, right.rank};
    CHECK(good.run() == KERAS_RNN_INVALID_ARGUMENT, "no data");
    CHECK(std::strstr(keras_rnn_error(), "no data"), "%s", keras_rnn_error());
    *array = {right.data, nullptr, right.rank};
    CHECK(good.run() == KERAS_RNN_INVALID_ARGUMENT, "no shape");
    *array = right;
  }
  CHECK(keras_rnn_forward(&good.problem, nullptr) == KERAS_RNN_INVALID_ARGUMENT, "no results");
  good.problem.cell = nullptr;
  CHECK(good.run() == KERAS_RNN_INVALID_ARGUMENT, "no cell");

  for (const Shape& sizes : {Shape{0, 3, 4}, Shape{2, 0, 4}, Shape{2, 3, 0}}) {
    CHECK(Case(sizes[0], sizes[1], sizes[2], 5).run() == KERAS_RNN_OK, "%s", keras_rnn_error());
  }
}
