// Vector activations and their derivatives. NaN goes through every activation.
//
// tanh and sigmoid are within 4 units in the last place, in both precisions, wherever the true
// value exceeds exp(-kLimit); tests/native/activations_test.cc holds them to that.
#pragma once

#include "vector.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
struct ExpConstants;
template <>
struct ExpConstants<float> {
  static constexpr int kMantissaBits = 23, kExponentBias = 127;
  static constexpr int kDegree = 3;    // of the Padé approximant: the lowest within half an ulp
  static constexpr float kLimit = 87;  // exp(kLimit) and its inverse are normal numbers
};
template <>
struct ExpConstants<double> {
  static constexpr int kMantissaBits = 52, kExponentBias = 1023;
  static constexpr int kDegree = 6;
  static constexpr double kLimit = 708;
};

// A comparison with NaN is false, so NaN stays. With a constant limit, GCC would compare and blend
// where one instruction does it, so the limit is hidden from it.
template <class Real>
KERAS_RNN_INLINE Vec<Real> opaque(Real value) {
  Vec<Real> limit = splat(value);
#if defined(__x86_64__) && !defined(KERAS_RNN_EMULATE_AVX512)
  asm("" : "+v"(limit));
#endif
  return limit;
}

template <class Real>
KERAS_RNN_INLINE Vec<Real> at_most(Vec<Real> x, Real high) {
  const Vec<Real> limit = opaque(high);
  return limit < x ? limit : x;
}

template <class Real>
KERAS_RNN_INLINE Vec<Real> clamp(Vec<Real> x, Real low, Real high) {
  const Vec<Real> limit = opaque(low);
  return at_most(limit > x ? limit : x, high);
}

// Of r^k in the numerator of exp's Padé approximant. The denominator is the same with -r.
constexpr long double pade_coefficient(int degree, int k) {
  return k == 0 ? 1
                : pade_coefficient(degree, k - 1) * (degree - k + 1) / (k * (2 * degree - k + 1));
}

// Every second coefficient from the k-th on, as a polynomial in r^2.
template <class Real, int k>
KERAS_RNN_INLINE Vec<Real> pade_half(Vec<Real> r_squared) {
  constexpr int degree = ExpConstants<Real>::kDegree;
  constexpr Real coefficient = pade_coefficient(degree, k);
  if constexpr (k + 2 > degree) {
    return splat(coefficient);
  } else {
    return coefficient + r_squared * pade_half<Real, k + 2>(r_squared);
  }
}

// exp(x) = power * (even + odd) / (even - odd). tanh and sigmoid divide anyway, so a quotient costs
// them nothing, and it needs half the terms of a polynomial.
template <class Real>
struct Exp {
  Vec<Real> power, even, odd;

  // |x| must be at most kLimit.
  KERAS_RNN_INLINE explicit Exp(Vec<Real> x) {
    using Constants = ExpConstants<Real>;
    using Bits = typename VectorTypes<Real>::Bits;
    constexpr long double ln2 = 0.693147180559945309417232121458176568L;
    constexpr Real ln2_high = 355.0 / 512;  // few digits, so that n * ln2_high is exact
    constexpr Real ln2_low = -2.12194440054690582767878541823431924e-4L;
    // Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    constexpr Real shifter = 1.5 * (1LL << Constants::kMantissaBits) + Constants::kExponentBias;

    // exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2.
    const Vec<Real> shifted = x * Real(1 / ln2) + shifter;
    const Vec<Real> n = shifted - shifter;
    const Vec<Real> r = (x - n * ln2_high) - n * ln2_low;
    power = (Vec<Real>)((Bits)shifted << Constants::kMantissaBits);
    even = pade_half<Real, 0>(r * r);
    odd = r * pade_half<Real, 1>(r * r);
  }
};

template <class Real>
KERAS_RNN_INLINE Vec<Real> sigmoid(Vec<Real> x) {
  constexpr Real limit = ExpConstants<Real>::kLimit;
  const Exp<Real> e(clamp<Real>(x, -limit, limit));
  const Vec<Real> above = e.power * (e.even + e.odd);
  return above / (above + (e.even - e.odd));
}

// Near zero the power is 1, and the numerator is 2 * odd with all its digits.
template <class Real>
KERAS_RNN_INLINE Vec<Real> tanh(Vec<Real> x) {
  using Bits = typename VectorTypes<Real>::Bits;
  const Bits sign = (Bits)x & (Bits)splat(-Real{0});
  const Vec<Real> twice = (Vec<Real>)((Bits)(x + x) ^ sign);
  const Exp<Real> e(at_most(twice, ExpConstants<Real>::kLimit));
  const Vec<Real> above = (e.power - Real{1}) * e.even + (e.power + Real{1}) * e.odd;
  return (Vec<Real>)((Bits)(above / (above + Real{2} * (e.even - e.odd))) | sign);
}

// Calls use(function of a vector), so that no loop in it has to ask which activation it runs.
template <class Real, class Use>
KERAS_RNN_INLINE void with_activation(Activation activation, Use use) {
  using V = Vec<Real>;
  switch (activation) {
    case Activation::kTanh:
      return use([](V x) { return tanh<Real>(x); });
    case Activation::kSigmoid:
      return use([](V x) { return sigmoid<Real>(x); });
    case Activation::kHardSigmoid:
      return use([](V x) { return clamp<Real>(x + Real{3}, 0, 6) / Real{6}; });
    case Activation::kRelu:
      return use([](V x) { return x < V{} ? V{} : x; });
    case Activation::kLinear:
      return use([](V x) { return x; });
  }
}

// The gradient before an activation, from its value y and the gradient after it.
template <class Real>
KERAS_RNN_INLINE Vec<Real> backpropagate(Activation activation, Vec<Real> y, Vec<Real> d_y) {
  constexpr Real one = 1;
  const Vec<Real> zero = {};
  if (activation == Activation::kSigmoid) return d_y * (y * (one - y));
  if (activation == Activation::kTanh) return d_y * (one - y * y);
  if (activation == Activation::kRelu) return y > zero ? d_y : zero;
  if (activation == Activation::kHardSigmoid) return y * (one - y) > zero ? d_y * (one / 6) : zero;
  return d_y;
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
