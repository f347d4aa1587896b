#include "denormals.h"

#include "platform.h"

namespace keras_rnn {

FlushDenormals::FlushDenormals() : float_mode_(platform::float_mode()) {
  platform::set_float_mode(float_mode_ | platform::kFlushBits);
}

FlushDenormals::~FlushDenormals() { platform::set_float_mode(float_mode_); }

}  // namespace keras_rnn
