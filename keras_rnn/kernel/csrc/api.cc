// The C API of the built-in cells. Every shape is checked here, before the kernel touches memory.
#include "checks.h"
#include "threads.h"

namespace keras_rnn {
namespace {

Activation parse_activation(const std::string& name) {
  if (name == "tanh") return Activation::kTanh;
  if (name == "sigmoid") return Activation::kSigmoid;
  if (name == "hard_sigmoid") return Activation::kHardSigmoid;
  if (name == "relu") return Activation::kRelu;
  if (name == "linear") return Activation::kLinear;
  throw std::invalid_argument("The kernel has no activation '" + name + "'.");
}

// A problem whose arrays all have the shapes that they must.
template <class Real>
class CheckedProblem {
 public:
  CheckedProblem(const keras_rnn_problem& given, bool needs_data) : needs_data_(needs_data) {
    read_settings(given);
    read_sizes(given);
    p_.x = data<Real>("x", given.x, "(batch, steps, features)", {p_.batch, p_.steps, p_.features});
    p_.initial_states = states<const Real>("initial_states", given.initial_states);
    p_.kernel = kernel("kernel", given.kernel);
    p_.recurrent_kernel = recurrent_kernel("recurrent_kernel", given.recurrent_kernel);
    if (is_given(given.bias)) {
      p_.bias_rows = given.bias.rank == 2 ? 2 : 1;
      p_.bias = bias("bias", given.bias);
    }
    if (is_given(given.mask)) {
      p_.mask = data<unsigned char>("mask", given.mask, "(batch, steps)", {p_.batch, p_.steps});
    }
    p_.input_dropout = dropout("input_dropout", given.input_dropout, p_.features);
    p_.recurrent_dropout = dropout("recurrent_dropout", given.recurrent_dropout, p_.units);
  }

  keras_rnn_sizes sizes() const {
    return {p_.batch, p_.steps, p_.features, p_.units, saved_bytes()};
  }

  void forward(const keras_rnn_results& given) const {
    Results<Real> results;
    if (is_given(given.outputs) || is_given(given.saved)) {
      results.outputs = sequence("outputs", given.outputs);
    }
    results.final_states = states<Real>("final_states", given.final_states);
    if (is_given(given.saved)) results.saved = saved(given.saved);
    kernel_->forward(p_, results);
  }

  void backward(const keras_rnn_gradients& given) const {
    Gradients<Real> g;
    g.outputs = sequence("outputs", given.outputs);
    g.saved = saved(given.saved);
    if (is_given(given.d_outputs)) g.d_outputs = sequence("d_outputs", given.d_outputs);
    g.d_final_states = states<const Real>("d_final_states", given.d_final_states);
    if (is_given(given.d_x)) {
      g.d_x = data<Real>("d_x", given.d_x, "(batch, steps, features)",
                         {p_.batch, p_.steps, p_.features});
    }
    g.d_initial_states = states<Real>("d_initial_states", given.d_initial_states);
    if (is_given(given.d_kernel) || is_given(given.d_recurrent_kernel) || is_given(given.d_bias)) {
      g.d_kernel = kernel("d_kernel", given.d_kernel);
      g.d_recurrent_kernel = recurrent_kernel("d_recurrent_kernel", given.d_recurrent_kernel);
      g.d_bias = p_.bias_rows ? bias("d_bias", given.d_bias) : nowhere<Real>();
    }
    kernel_->backward(p_, g);
  }

 private:
  void read_settings(const keras_rnn_problem& given) {
    p_.options = {parse_activation(word(given.activation)),
                  parse_activation(word(given.gate_activation)), given.go_backwards != 0,
                  given.zero_output_for_mask != 0, checked_threads(given.threads)};
    const std::string cell = word(given.cell), set = word(given.instruction_set);
    kernel_ = find_kernel<Real>(cell, set);
    if (!kernel_) {
      throw std::invalid_argument("This machine has no kernel for cell '" + cell +
                                  "' with instruction set '" + set + "'.");
    }
    if (const Index count = given.initial_states ? given.state_count : 0;
        count != kernel_->states) {
      throw std::invalid_argument("The number of states for cell '" + cell + "' must be " +
                                  std::to_string(kernel_->states) +
                                  ". Received: " + std::to_string(count));
    }
  }

  void read_sizes(const keras_rnn_problem& given) {
    const Shape x = shape_of(given.x), h = shape_of(given.initial_states[0]);
    if (x.size() != 3 || *std::min_element(x.begin(), x.end()) < 0) {
      reject("x", given.x, "(batch, steps, features)");
    }
    if (h.size() != 2 || h[1] < 1) {
      reject("initial_states", given.initial_states[0], "(batch, units), units > 0");
    }
    p_.batch = x[0], p_.steps = x[1], p_.features = x[2], p_.units = h[1];
    columns_ = checked_product({kernel_->gates, p_.units});
    checked_product({p_.batch, p_.steps, columns_});
  }

  // The kernel takes a null pointer for an array that is left out, so an empty one needs another.
  template <class Item>
  static Item* nowhere() {
    alignas(kCacheLine) static Item item;
    return &item;
  }

  template <class Item>
  Item* data(const char* name, const Array& array, const char* meaning, const Shape& shape) const {
    if (shape_of(array) != shape) reject(name, array, meaning + (" = " + describe(shape)));
    if (checked_product(shape) == 0) return nowhere<Item>();
    if (needs_data_) require_data(name, array);
    return static_cast<Item*>(array.data);
  }

  template <class Item>
  States<Item> states(const char* name, const Array* arrays) const {
    States<Item> states = {};
    for (Index i = 0; i < kernel_->states; ++i) {
      states[i] =
          data<Real>(name, arrays ? arrays[i] : Array{}, "(batch, units)", {p_.batch, p_.units});
    }
    return states;
  }

  Real* sequence(const char* name, const Array& array) const {
    return data<Real>(name, array, "(batch, steps, units)", {p_.batch, p_.steps, p_.units});
  }

  Real* kernel(const char* name, const Array& array) const {
    return data<Real>(name, array, "(features, gates * units)", {p_.features, columns_});
  }

  Real* recurrent_kernel(const char* name, const Array& array) const {
    return data<Real>(name, array, "(units, gates * units)", {p_.units, columns_});
  }

  Real* bias(const char* name, const Array& array) const {
    const Shape shape = p_.bias_rows == 2 ? Shape{2, columns_} : Shape{columns_};
    return data<Real>(name, array, "([2,] gates * units)", shape);
  }

  Dropout<Real> dropout(const char* name, const Array& array, Index width) const {
    if (!is_given(array)) return {};
    const Shape shape = shape_of(array);
    const Index count = !shape.empty() && shape[0] == 1 ? 1 : kernel_->gates;
    return {data<Real>(name, array, "(1 or gates, batch, width)", {count, p_.batch, width}), count};
  }

  std::int64_t saved_bytes() const {
    return checked_product({p_.batch, p_.steps, kernel_->saved_width(p_.units), sizeof(Real)});
  }

  Real* saved(const Array& array) const {
    Real* saved = data<Real>("saved", array, "(bytes,)", {saved_bytes()});
    require_aligned(saved);
    return saved;
  }

  const bool needs_data_;
  const Kernel<Real>* kernel_ = nullptr;
  Problem<Real> p_;
  Index columns_ = 0;
};

// Calls use(the checked problem).
template <class Use>
keras_rnn_status with_checked(const keras_rnn_problem* problem, const void* other, bool needs_data,
                              Use use) {
  return guarded({problem, other}, [&] {
    with_number_type(problem->number_bytes, [&](auto number) {
      use(CheckedProblem<decltype(number)>(*problem, needs_data));
    });
  });
}

}  // namespace
}  // namespace keras_rnn

using keras_rnn::with_checked;

keras_rnn_status keras_rnn_measure(const keras_rnn_problem* problem, keras_rnn_sizes* sizes) {
  return with_checked(problem, sizes, false, [&](const auto& p) { *sizes = p.sizes(); });
}

keras_rnn_status keras_rnn_forward(const keras_rnn_problem* problem,
                                   const keras_rnn_results* results) {
  return with_checked(problem, results, true, [&](const auto& p) { p.forward(*results); });
}

keras_rnn_status keras_rnn_backward(const keras_rnn_problem* problem,
                                    const keras_rnn_gradients* gradients) {
  return with_checked(problem, gradients, true, [&](const auto& p) { p.backward(*gradients); });
}

void keras_rnn_use_openmp(keras_rnn::Lender parallel) { keras_rnn::borrow_threads_from(parallel); }

void* keras_rnn_allocate(size_t bytes, void** data) {
  try {
    auto* buffer = new keras_rnn::Buffer(bytes);
    *data = buffer->as<void>();
    return buffer;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void keras_rnn_release(void* handle) { delete static_cast<keras_rnn::Buffer*>(handle); }
