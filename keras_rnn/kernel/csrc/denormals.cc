#include "denormals.h"

#include "platform.h"

namespace keras_rnn {

// Setting the mode stalls the processor, and an audio host has usually set it already.
FlushDenormals::FlushDenormals() : float_mode_(platform::float_mode()) {
  if (~float_mode_ & platform::kFlushBits)
    platform::set_float_mode(float_mode_ | platform::kFlushBits);
}

FlushDenormals::~FlushDenormals() {
  if (~float_mode_ & platform::kFlushBits) platform::set_float_mode(float_mode_);
}

}  // namespace keras_rnn
