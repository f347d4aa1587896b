#pragma once

#include <cstdint>

namespace keras_rnn {

// While it lives, denormal numbers count as zero, as they do in TensorFlow. Vanishing gradients and
// fading states pass through them, and many processors take a hundred times as long there.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t float_mode_;
};

}  // namespace keras_rnn
