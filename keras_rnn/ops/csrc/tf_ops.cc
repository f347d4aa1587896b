// The two TensorFlow ops. Every shape is checked here, before the kernel touches memory.
#include <initializer_list>
#include <type_traits>

#include "kernel.h"
#include "tf_call.h"

namespace keras_rnn {
namespace {

using tf::api;
using Specs = std::initializer_list<const char*>;

template <class Real>
constexpr tf::DataType kDataType = std::is_same_v<Real, float> ? tf::kFloat : tf::kDouble;

Activation parse_activation(const std::string& name) {
  if (name == "tanh") return Activation::kTanh;
  if (name == "sigmoid") return Activation::kSigmoid;
  if (name == "hard_sigmoid") return Activation::kHardSigmoid;
  if (name == "relu") return Activation::kRelu;
  if (name == "linear") return Activation::kLinear;
  throw std::invalid_argument("The kernel has no activation '" + name + "'.");
}

// The attributes and the first inputs, which both ops share.
template <class Real>
class SequenceOp {
 public:
  static constexpr const char* kSharedAttributes[] = {
      "T: {float, double}",         "states: int >= 1",        "cell: string",
      "activation: string",         "gate_activation: string", "go_backwards: bool",
      "zero_output_for_mask: bool", "instruction_set: string", "threads: int >= 1"};
  static constexpr const char* kSharedInputs[] = {"x: T",
                                                  "initial_states: states * T",
                                                  "kernel: T",
                                                  "recurrent_kernel: T",
                                                  "bias: T",
                                                  "mask: bool",
                                                  "input_dropout: T",
                                                  "recurrent_dropout: T"};

 protected:
  explicit SequenceOp(const tf::Attributes& attributes)
      : options_{parse_activation(attributes.word("activation")),
                 parse_activation(attributes.word("gate_activation")),
                 attributes.flag("go_backwards"), attributes.flag("zero_output_for_mask"),
                 attributes.number("threads")} {
    const std::string cell = attributes.word("cell"), set = attributes.word("instruction_set");
    kernel_ = find_kernel<Real>(cell, set);
    if (!kernel_) {
      throw std::invalid_argument("This machine has no kernel for cell '" + cell +
                                  "' with instruction set '" + set + "'.");
    }
    if (const int states = attributes.number("states"); states != kernel_->states) {
      throw std::invalid_argument("The number of states for cell '" + cell + "' must be " +
                                  std::to_string(kernel_->states) +
                                  ". Received: " + std::to_string(states));
    }
  }

  Problem<Real> read_problem(tf::Call& call) const {
    const tf::Input x = call.next_input("x"), h = call.next_input("initial_states");
    if (x.shape.size() != 3) x.reject("(batch, steps, features)");
    if (h.shape.size() != 2 || h.shape[1] < 1) h.reject("(batch, units), units > 0");

    Problem<Real> p;
    p.options = options_;
    p.batch = x.shape[0], p.steps = x.shape[1], p.features = x.shape[2], p.units = h.shape[1];
    const Index columns = tf::checked_product({kernel_->gates, p.units});
    tf::checked_product({p.batch, p.steps, columns});
    p.x = static_cast<const Real*>(x.data);
    for (Index i = 0; i < kernel_->states; ++i) {
      p.initial_states[i] = read_state(i == 0 ? h : call.next_input("initial_states"), p);
    }
    p.kernel = call.next_input("kernel").with_shape<Real>("(features, gates * units)",
                                                          {p.features, columns});
    p.recurrent_kernel = call.next_input("recurrent_kernel")
                             .with_shape<Real>("(units, gates * units)", {p.units, columns});
    if (const tf::Input bias = call.next_input("bias"); !bias.absent()) {
      p.bias_rows = bias.shape.size() == 2 ? 2 : 1;
      p.bias = bias.with_shape<Real>("([2,] gates * units)", bias_shape(p));
    }
    if (const tf::Input mask = call.next_input("mask"); !mask.absent()) {
      p.mask = mask.with_shape<unsigned char>("(batch, steps)", {p.batch, p.steps});
    }
    p.input_dropout = read_dropout(call.next_input("input_dropout"), p.batch, p.features);
    p.recurrent_dropout = read_dropout(call.next_input("recurrent_dropout"), p.batch, p.units);
    return p;
  }

  static const Real* read_state(const tf::Input& state, const Problem<Real>& p) {
    return state.with_shape<Real>("(batch, units)", {p.batch, p.units});
  }

  States<Real> make_states(tf::Call& call, const Problem<Real>& p) const {
    States<Real> states = {};
    for (Index i = 0; i < kernel_->states; ++i) {
      states[i] = call.next_output<Real>(kDataType<Real>, {p.batch, p.units});
    }
    return states;
  }

  tf::Shape bias_shape(const Problem<Real>& p) const {
    const Index columns = kernel_->gates * p.units;
    return p.bias_rows == 2 ? tf::Shape{2, columns} : tf::Shape{p.bias_rows * columns};
  }

  // Bytes, so that no tape differentiates them and no numerics check reads their unused parts.
  tf::Shape saved_shape(const Problem<Real>& p) const {
    return {tf::checked_product({p.batch, p.steps, kernel_->saved_width(p.units), sizeof(Real)})};
  }

  const Kernel<Real>* kernel_;

 private:
  Dropout<Real> read_dropout(const tf::Input& input, Index batch, Index width) const {
    if (input.absent()) return {};
    const Index count = !input.shape.empty() && input.shape[0] == 1 ? 1 : kernel_->gates;
    return {input.with_shape<Real>("(1 or gates, batch, width)", {count, batch, width}), count};
  }

  const Options options_;
};

template <class Real>
class ForwardOp : public SequenceOp<Real> {
 public:
  static constexpr const char* kName = "KerasRnnForward";

  explicit ForwardOp(const tf::Attributes& attributes)
      : SequenceOp<Real>(attributes),
        return_sequences_(attributes.flag("return_sequences")),
        save_(attributes.flag("save")) {}

  void compute(tf::Call& call) const {
    constexpr tf::DataType type = kDataType<Real>;
    const Problem<Real> p = this->read_problem(call);
    Results<Real> results;
    results.outputs =
        call.next_output<Real>(type, {p.batch, p.steps, p.units}, return_sequences_ || save_);
    results.final_states = this->make_states(call, p);
    results.saved =
        reinterpret_cast<Real*>(call.next_output<char>(tf::kUint8, this->saved_shape(p), save_));
    this->kernel_->forward(p, results);
  }

 private:
  const bool return_sequences_, save_;
};

template <class Real>
class BackwardOp : public SequenceOp<Real> {
 public:
  static constexpr const char* kName = "KerasRnnBackward";

  explicit BackwardOp(const tf::Attributes& attributes)
      : SequenceOp<Real>(attributes),
        input_gradient_(attributes.flag("input_gradient")),
        weight_gradients_(attributes.flag("weight_gradients")) {}

  void compute(tf::Call& call) const {
    constexpr tf::DataType type = kDataType<Real>;
    const Problem<Real> p = this->read_problem(call);
    const tf::Shape sequence{p.batch, p.steps, p.units};
    const Index columns = this->kernel_->gates * p.units;

    Gradients<Real> g;
    g.outputs = call.next_input("outputs").with_shape<Real>("(batch, steps, units)", sequence);
    g.saved = call.next_input("saved").with_shape<Real>("(bytes,)", this->saved_shape(p));
    if (reinterpret_cast<std::uintptr_t>(g.saved) % kCacheLine != 0) {
      throw std::invalid_argument("`saved` must be the forward op's own output, not a slice.");
    }
    if (const tf::Input d_outputs = call.next_input("d_outputs"); !d_outputs.absent()) {
      g.d_outputs = d_outputs.with_shape<Real>("(batch, steps, units)", sequence);
    }
    for (Index i = 0; i < this->kernel_->states; ++i) {
      g.d_final_states[i] = this->read_state(call.next_input("d_final_states"), p);
    }

    g.d_x = call.next_output<Real>(type, {p.batch, p.steps, p.features}, input_gradient_);
    g.d_initial_states = this->make_states(call, p);
    g.d_kernel = call.next_output<Real>(type, {p.features, columns}, weight_gradients_);
    g.d_recurrent_kernel = call.next_output<Real>(type, {p.units, columns}, weight_gradients_);
    g.d_bias = call.next_output<Real>(type, this->bias_shape(p), weight_gradients_);
    this->kernel_->backward(p, g);
  }

 private:
  const bool input_gradient_, weight_gradients_;
};

template <class Op>
void register_kernel(tf::DataType type) {
  const auto create = [](tf::Construction* construction) -> void* {
    Op* op = nullptr;
    tf::report_errors(construction, api().OpKernelConstruction_Failure,
                      [&] { op = new Op(tf::Attributes(construction)); });
    return op;
  };
  const auto compute = [](void* op, tf::Context* context) {
    tf::report_errors(context, api().OpKernelContext_Failure, [&] {
      tf::Call call(context);
      static_cast<const Op*>(op)->compute(call);
    });
  };
  const auto destroy = [](void* op) { delete static_cast<Op*>(op); };

  const tf::OwnedStatus status;
  tf::KernelBuilder* builder = api().NewKernelBuilder(Op::kName, "CPU", create, compute, destroy);
  api().KernelBuilder_TypeConstraint(builder, "T", type, status);
  status.check();
  api().RegisterKernelBuilder(Op::kName, builder, status);
  status.check();
}

template <template <class> class Op>
void register_op(Specs attributes, Specs inputs, Specs outputs) {
  tf::OpBuilder* builder = api().NewOpDefinitionBuilder(Op<float>::kName);
  const auto add_all = [&](auto add, const auto& specs) {
    for (const char* spec : specs) add(builder, spec);
  };
  add_all(api().OpDefinitionBuilderAddAttr, Op<float>::kSharedAttributes);
  add_all(api().OpDefinitionBuilderAddAttr, attributes);
  add_all(api().OpDefinitionBuilderAddInput, Op<float>::kSharedInputs);
  add_all(api().OpDefinitionBuilderAddInput, inputs);
  add_all(api().OpDefinitionBuilderAddOutput, outputs);
  // The shapes depend on flags, which a C shape function cannot read. Python sets them.
  api().OpDefinitionBuilderSetShapeInferenceFunction(builder,
                                                     api().ShapeInferenceContextSetUnknownShape);
  const tf::OwnedStatus status;
  api().RegisterOpDefinition(builder, status);
  status.check();
  register_kernel<Op<float>>(tf::kFloat);
  register_kernel<Op<double>>(tf::kDouble);
}

// tf.load_op_library collects the ops that a library registers while it loads.
const std::string registration_error = []() -> std::string {
  try {
    // The forward op only carries the two gradient flags, as a hint for its gradient function.
    register_op<ForwardOp>(
        {"return_sequences: bool", "save: bool", "input_gradient: bool", "weight_gradients: bool"},
        {}, {"outputs: T", "final_states: states * T", "saved: uint8"});
    register_op<BackwardOp>(
        {"input_gradient: bool", "weight_gradients: bool"},
        {"outputs: T", "saved: uint8", "d_outputs: T", "d_final_states: states * T"},
        {"d_x: T", "d_initial_states: states * T", "d_kernel: T", "d_recurrent_kernel: T",
         "d_bias: T"});
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}();

const std::string instruction_set_list = [] {
  std::string list;
  for (std::string_view name : instruction_sets()) list.append(name).append(" ");
  return list;
}();

}  // namespace
}  // namespace keras_rnn

#pragma GCC visibility push(default)
extern "C" const char* keras_rnn_registration_error() {
  return keras_rnn::registration_error.c_str();
}
extern "C" const char* keras_rnn_instruction_sets() {
  return keras_rnn::instruction_set_list.c_str();
}
#pragma GCC visibility pop
