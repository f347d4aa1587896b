// The layout of what XLA's foreign function interface passes, as far as the handlers read it.
// It is the same in versions 0.1 to 0.4, so the build needs neither TensorFlow nor JAX.
#pragma once

#include <cstddef>
#include <cstdint>

namespace keras_rnn::xla {

constexpr int kMajorVersion = 0, kOldestMinorVersion = 1, kNewestMinorVersion = 4;

enum DataType { kBool = 1, kInt64 = 5, kUint8 = 6, kFloat = 11, kDouble = 12 };
enum AttributeType { kScalar = 3, kString = 4 };
enum Code { kInvalidArgument = 3, kResourceExhausted = 8 };

struct Error;
struct Frame;
using Handler = Error*(Frame*);

struct Extension {
  std::size_t size;
  int type;
  Extension* next;
};

// Most structs begin with their size, which tells a reader how many fields the writer knew.
struct Header {
  std::size_t size;
  Extension* extensions;
};

struct Version {
  Header header;
  int major, minor;
};

// XLA calls a handler with this extension to ask what it is, instead of running it.
struct MetadataRequest {
  static constexpr int kType = 1;
  Extension extension;
  struct {
    std::size_t size;
    Version version;
    std::uint32_t traits;
  }* answer;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Scalar {
  int type;
  void* value;
};

struct Buffer {
  Header header;
  int type;
  void* data;
  std::int64_t rank;
  std::int64_t* shape;
};

struct Buffers {
  Header header;
  std::int64_t count;
  int* kinds;
  Buffer** items;
};

struct AttributeList {
  Header header;
  std::int64_t count;
  int* types;
  Text** names;
  void** values;
};

struct NewError {
  Header header;
  const char* message;
  int code;
};

struct ErrorQuery {
  Header header;
  Error* error;
  const char* message;
  int code;
};

struct Registration {
  Header header;
  Text name, platform;
  Handler* before_running[3];
  Handler* run;
  void* later_fields[4];  // zeros, since versions differ in what follows
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(NewError*);
  void (*describe_error)(ErrorQuery*);
  void (*destroy_error)(ErrorQuery*);
  Error* (*register_handler)(Registration*);
};

struct Frame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs, outputs;
  AttributeList attributes;
};

}  // namespace keras_rnn::xla
