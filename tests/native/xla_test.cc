// XLA's handlers, called as XLA would: with `saved` at any address, and with arrays that are wrong.
#include <deque>
#include <string>
#include <vector>

#include "check.h"
#include "keras_rnn.h"
#include "xla/xla_api.h"

extern "C" keras_rnn::xla::Handler keras_rnn_xla_forward, keras_rnn_xla_backward;

namespace {

using namespace keras_rnn::xla;
using Shape = std::vector<std::int64_t>;

std::string last_error;

struct Array {
  Shape shape;
  void* data = nullptr;
  int type = kFloat;
};

// h' = x * kernel + h * recurrent_kernel, in one unit. Returns the error, if any.
std::string call(Handler* handler, std::vector<Array> inputs, std::vector<Array> outputs,
                 std::string left_out = "") {
  std::deque<Buffer> buffers;
  std::vector<Buffer*> items;
  for (auto* arrays : {&inputs, &outputs}) {
    for (Array& a : *arrays) {
      const std::int64_t rank = a.shape.size();
      items.push_back(&buffers.emplace_back(Buffer{{}, a.type, a.data, rank, a.shape.data()}));
    }
  }
  std::deque<Text> texts;
  std::vector<Text*> names;
  std::vector<int> types;
  std::vector<void*> values;
  const auto text = [&](std::string_view s) {
    return &texts.emplace_back(Text{s.data(), s.size()});
  };
  const auto add = [&](const char* name, int type, void* value) {
    if (name != left_out)
      names.push_back(text(name)), types.push_back(type), values.push_back(value);
  };
  std::int64_t one = 1;
  unsigned char truth[] = {0, 1};
  Scalar number = {kInt64, &one}, no = {kBool, &truth[0]}, yes = {kBool, &truth[1]};
  const std::string_view sets = keras_rnn_instruction_sets();
  add("instruction_set", kString, text(sets.substr(0, sets.find(' '))));
  add("cell", kString, text("rnn"));
  for (auto name : {"activation", "gate_activation"}) add(name, kString, text("linear"));
  for (auto name : {"states", "threads"}) add(name, kScalar, &number);
  for (auto name : {"go_backwards", "zero_output_for_mask"}) add(name, kScalar, &no);
  for (auto name : {"return_sequences", "save", "input_gradient", "weight_gradients"}) {
    add(name, kScalar, &yes);
  }
  Api api = {};
  api.create_error = [](NewError* error) {
    last_error = error->message;
    return reinterpret_cast<Error*>(&last_error);
  };
  Frame frame = {};
  frame.api = &api;
  frame.inputs = {{}, std::int64_t(inputs.size()), nullptr, items.data()};
  frame.outputs = {{}, std::int64_t(outputs.size()), nullptr, items.data() + inputs.size()};
  frame.attributes = {{}, std::int64_t(names.size()), types.data(), names.data(), values.data()};
  return handler(&frame) ? last_error : "";
}

void expect(const std::string& error, const char* words) {
  CHECK(error.find(words) != std::string::npos, "'%s' lacks '%s'", error.c_str(), words);
}

}  // namespace

void test_xla_handlers() {
  float x[] = {1, 2}, h = 1, kernel = 3, recurrent = 2, y[2], last, d_last = 1;
  const Array absent = {{0}};
  const std::vector<Array> inputs = {{{1, 2, 1}, x},
                                     {{1, 1}, &h},
                                     {{1, 1}, &kernel},
                                     {{1, 1}, &recurrent},
                                     absent,
                                     {{0}, nullptr, kBool},
                                     absent,
                                     absent};
  // The size of `saved` depends on the instruction set, and only the right one is accepted.
  alignas(64) unsigned char memory[1024];
  std::vector<Array> outputs = {{{1, 2, 1}, y}, {{1, 1}, &last}, {{1, 2, 0}, memory, kUint8}};
  for (std::string error; !(error = call(keras_rnn_xla_forward, inputs, outputs)).empty();) {
    expect(error, "wrong size");
    CHECK((outputs[2].shape[2] += 4) < 400, "no size of `saved` is accepted");
  }
  for (int offset : {0, 16}) {
    outputs[2].data = memory + offset;
    CHECK(call(keras_rnn_xla_forward, inputs, outputs).empty(), "%s", last_error.c_str());
    CHECK(y[0] == 5 && y[1] == 16 && last == 16, "the outputs are %g and %g", y[0], y[1]);
    std::vector<Array> known = inputs;
    known.insert(known.end(), {outputs[0], outputs[2], absent, {{1, 1}, &d_last}});
    float d_x[2], d[3];
    const std::vector<Array> gradients = {
        {{1, 2, 1}, d_x}, {{1, 1}, d}, {{1, 1}, d + 1}, {{1, 1}, d + 2}, absent};
    CHECK(call(keras_rnn_xla_backward, known, gradients).empty(), "%s", last_error.c_str());
    CHECK(d_x[0] == 6 && d_x[1] == 3 && d[0] == 4 && d[1] == 4 && d[2] == 7, "at offset %d",
          offset);
  }
  expect(call(keras_rnn_xla_forward, inputs, outputs, "threads"), "'threads' is missing");
  expect(call(keras_rnn_xla_forward, {inputs.begin(), inputs.end() - 1}, outputs),
         "lacks an array");
  expect(call(keras_rnn_xla_forward, inputs, {}), "lacks an array");
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    std::vector<Array> wrong = inputs;
    wrong[index].type = kDouble;
    expect(call(keras_rnn_xla_forward, wrong, outputs), "wrong dtype");
  }
}
