// The functions of the C API that every build has: errors, and what the build holds.
#include <cstdio>

#include "checks.h"

namespace {

thread_local char last_error[1024];

}  // namespace

keras_rnn_status keras_rnn::fail(keras_rnn_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

const char* keras_rnn_error() { return last_error; }

int32_t keras_rnn_api_version() { return KERAS_RNN_API_VERSION; }

const char* keras_rnn_instruction_sets() {
  static const std::string list = [] {
    std::string names;
    for (std::string_view name : keras_rnn::instruction_sets()) names.append(name).append(" ");
    return names;
  }();
  return list.c_str();
}
