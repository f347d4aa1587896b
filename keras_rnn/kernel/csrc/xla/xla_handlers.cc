// The ops as handlers of XLA's custom calls, for JAX and for TensorFlow under jit_compile=True.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "../framework_ops.h"
#include "../platform.h"
#include "xla_api.h"

namespace keras_rnn::xla {
namespace {

using glue::Holds, glue::Shape;

class Attributes {
 public:
  explicit Attributes(const AttributeList& list) : list_(list) {}

  bool flag(const char* name) const { return scalar<unsigned char>(name, kBool); }
  int number(const char* name) const { return scalar<std::int64_t>(name, kInt64); }

  std::string word(const char* name) const {
    const auto* text = static_cast<const Text*>(find(name, kString));
    return {text->data, text->size};
  }

 private:
  const void* find(const char* name, AttributeType type) const {
    for (std::int64_t i = 0; i < list_.count; ++i) {
      const std::string_view given(list_.names[i]->data, list_.names[i]->size);
      if (given == name && list_.types[i] == type) return list_.values[i];
    }
    refuse(name);
  }

  template <class Value>
  Value scalar(const char* name, DataType type) const {
    const auto* found = static_cast<const Scalar*>(find(name, kScalar));
    if (found->type != type) refuse(name);
    return *static_cast<const Value*>(found->value);
  }

  [[noreturn]] static void refuse(const std::string& name) {
    throw std::invalid_argument("The attribute '" + name + "' is missing, or of another type.");
  }

  const AttributeList& list_;
};

// XLA has made the outputs already, so they are checked instead.
class OpRun : public glue::OpRunBase<OpRun> {
 public:
  using Attributes = xla::Attributes;

  explicit OpRun(const Frame& frame) : frame_(frame) {}

  // The first output of every op holds numbers.
  int number_bytes() const { return at(frame_.outputs, 0).type == kDouble ? 8 : 4; }

  keras_rnn_array input(Holds holds = Holds::kNumbers) {
    const Buffer& buffer = checked(at(frame_.inputs, inputs_++), holds);
    void* data = holds == Holds::kSaved ? aligned(buffer) : buffer.data;
    if (data != buffer.data) std::memcpy(data, buffer.data, count(buffer));
    return {data, buffer.shape, buffer.rank};
  }

  keras_rnn_array output(Shape shape, bool wanted = true, Holds holds = Holds::kNumbers) {
    const Buffer& buffer = checked(at(frame_.outputs, outputs_++), holds);
    if (count(buffer) != (wanted ? count_of(shape) : 0)) {
      throw std::invalid_argument("An output of the custom call has the wrong size.");
    }
    if (!wanted) return {};
    if (holds != Holds::kSaved) return array(buffer.data, std::move(shape));
    void* data = aligned(buffer);
    if (data != buffer.data) owed_ = &buffer;
    return array(data, std::move(shape));
  }

  void finish() const {
    if (owed_) std::memcpy(owed_->data, stand_in_, count(*owed_));
  }

 private:
  static const Buffer& at(const Buffers& buffers, std::int64_t index) {
    if (index >= buffers.count) throw std::invalid_argument("The custom call lacks an array.");
    return *buffers.items[index];
  }

  static std::int64_t count(const Buffer& buffer) { return count_of(buffer.shape, buffer.rank, 1); }

  const Buffer& checked(const Buffer& buffer, Holds holds) const {
    const DataType numbers = number_bytes() == 8 ? kDouble : kFloat;
    if (buffer.type != (holds == Holds::kMask    ? kBool
                        : holds == Holds::kSaved ? kUint8
                                                 : numbers)) {
      throw std::invalid_argument("An array of the custom call has the wrong dtype.");
    }
    return buffer;
  }

  // XLA promises less alignment than `saved` needs, though it mostly gives enough. A call reads or
  // writes one such array.
  void* aligned(const Buffer& saved) {
    if (reinterpret_cast<std::uintptr_t>(saved.data) % 64 == 0) return saved.data;
    if (count(saved) == 0) return nullptr;
    if (memory_) throw std::invalid_argument("The custom call both reads and writes `saved`.");
    memory_.reset(keras_rnn_allocate(count(saved), &stand_in_));
    if (!memory_) throw std::bad_alloc();
    return stand_in_;
  }

  const Frame& frame_;
  std::int64_t inputs_ = 0, outputs_ = 0;
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, keras_rnn_release};
  void* stand_in_ = nullptr;
  const Buffer* owed_ = nullptr;
};

bool answers_metadata_request(const Frame& frame) {
  Extension* extension = frame.header.extensions;
  if (!extension || extension->type != MetadataRequest::kType) return false;
  auto* answer = reinterpret_cast<MetadataRequest*>(extension)->answer;
  // XLA refuses a handler that is newer than itself.
  const int minor =
      frame.api ? std::min(frame.api->version.minor, kNewestMinorVersion) : kOldestMinorVersion;
  answer->version = {{sizeof(Version), nullptr}, kMajorVersion, minor};
  answer->traits = 0;
  return true;
}

// No exception may cross into XLA: it becomes an error of its own.
template <template <class> class Op>
Error* handle(Frame* frame) {
  if (answers_metadata_request(*frame)) return nullptr;
  const auto fail = [&](Code code, const char* message) {
    NewError error = {{sizeof error, nullptr}, message, code};
    return frame->api->create_error(&error);
  };
  try {
    OpRun call(*frame);
    Op<OpRun>(Attributes(frame->attributes), call.number_bytes()).compute(call);
    call.finish();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return fail(kResourceExhausted, glue::kOutOfMemory);
  } catch (const std::exception& error) {
    return fail(kInvalidArgument, error.what());
  }
}

// Before version 0.1 the struct held no version, and a pointer stands where its size would.
bool is_known(const Api& api) {
  return api.version.header.size == sizeof(Version) && api.version.major == kMajorVersion &&
         api.version.minor >= kOldestMinorVersion;
}

std::string add_handler(const Api& api, std::string_view name, Handler* handler) {
  Registration registration = {
      {sizeof registration, nullptr}, {name.data(), name.size()}, {"Host", 4}, {}, handler, {}};
  ErrorQuery query = {{sizeof query, nullptr}, api.register_handler(&registration), "", 0};
  if (!query.error) return "";
  api.describe_error(&query);
  const std::string message = query.message;
  api.destroy_error(&query);
  return message;
}

}  // namespace
}  // namespace keras_rnn::xla

using namespace keras_rnn;

extern "C" {

KERAS_RNN_API xla::Error* keras_rnn_xla_forward(xla::Frame* frame) {
  return xla::handle<glue::ForwardOp>(frame);
}
KERAS_RNN_API xla::Error* keras_rnn_xla_backward(xla::Frame* frame) {
  return xla::handle<glue::BackwardOp>(frame);
}
KERAS_RNN_API xla::Error* keras_rnn_xla_program(xla::Frame* frame) {
  return xla::handle<glue::ProgramOp>(frame);
}

// The interface of TensorFlow's XLA, or null if this TensorFlow does not export it.
KERAS_RNN_API const xla::Api* keras_rnn_xla_of_tensorflow() {
  void* get = platform::find_in_tensorflow("XLA_FFI_GetApi");
  // tensorflow-cpu and the build for Arm export only xla::ffi::GetXlaFfiApi, which gives the same.
  if (!get) get = platform::find_in_tensorflow("_ZN3xla3ffi12GetXlaFfiApiEv");
  return get ? reinterpret_cast<const xla::Api* (*)()>(get)() : nullptr;
}

// For a framework that has no Python function to do it. Returns why it failed, or "".
KERAS_RNN_API const char* keras_rnn_xla_register(const xla::Api* api, const char* name,
                                                 xla::Handler* handler) {
  thread_local std::string failure;
  failure = xla::is_known(*api) ? xla::add_handler(*api, name, handler)
                                : "its foreign function interface is of an unknown version";
  return failure.c_str();
}
}
