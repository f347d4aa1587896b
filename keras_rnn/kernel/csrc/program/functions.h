// Vector functions that only step programs need. NaN goes through each.
//
// All but erfc are within 8 units in the last place; tests/native/activations_test.cc checks that.
#pragma once

#include <cmath>
#include <limits>

#include "../activations.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
using Bits = typename VectorTypes<Real>::Bits;

template <class Real>
KERAS_RNN_INLINE Vec<Real> abs(Vec<Real> x) {
  return (Vec<Real>)((Bits<Real>)x & ~(Bits<Real>)splat(-Real{0}));
}

template <class V>
KERAS_RNN_INLINE V maximum(V a, V b) {
  return b != b ? b : a < b ? b : a;
}

template <class V>
KERAS_RNN_INLINE V minimum(V a, V b) {
  return b != b ? b : b < a ? b : a;
}

template <int distance, class V, std::size_t... lane>
KERAS_RNN_INLINE V swap_lanes(V x, std::index_sequence<lane...>) {
  return V{x[lane ^ distance]...};
}

// Every lane of the result holds the combination of all lanes that are a multiple of `period` away.
template <class Real, int distance = kLanes<Real> / 2, int period = 1, class Combine>
KERAS_RNN_INLINE Vec<Real> fold(Vec<Real> x, Combine combine) {
  x = combine(x, swap_lanes<distance>(x, std::make_index_sequence<kLanes<Real>>()));
  if constexpr (distance > period) return fold<Real, distance / 2, period>(x, combine);
  return x;
}

// To the nearest integer, and halves to the even one.
template <class Real>
KERAS_RNN_INLINE Vec<Real> round(Vec<Real> x) {
  constexpr Real whole = 1LL << ExpConstants<Real>::kMantissaBits;  // no fractions from here on
  const Vec<Real> size = abs<Real>(x), rounded = (size + whole) - whole;
  const Bits<Real> sign = (Bits<Real>)x ^ (Bits<Real>)size;
  return size < whole ? (Vec<Real>)((Bits<Real>)rounded | sign) : x;
}

template <class Real>
KERAS_RNN_INLINE Vec<Real> floor(Vec<Real> x) {
  const Vec<Real> nearest = round<Real>(x);
  return x < nearest ? nearest - Real{1} : nearest;
}

// The square of exp(x / 2), which overflows and underflows where exp does.
template <class Real>
KERAS_RNN_INLINE Vec<Real> exp(Vec<Real> x) {
  constexpr Real limit = ExpConstants<Real>::kLimit;
  const Exp<Real> e(clamp<Real>(x * Real{0.5}, -limit, limit));
  const Vec<Real> root = e.power * (Real{1} + (e.odd + e.odd) / (e.even - e.odd));
  return root * root;
}

template <class Real>
KERAS_RNN_INLINE Vec<Real> expm1(Vec<Real> x) {
  const Exp<Real> e(clamp<Real>(x, -1, 1));
  const Vec<Real> above = (e.power - Real{1}) * e.even + (e.power + Real{1}) * e.odd;
  return abs<Real>(x) < Real{1} ? above / (e.even - e.odd) : exp<Real>(x) - Real{1};
}

// log((1 + s) / (1 - s)) by its series.
template <class Real, int terms>
KERAS_RNN_INLINE Vec<Real> log_series(Vec<Real> s) {
  Vec<Real> sum = splat(Real{2} / (2 * terms - 1));
#pragma GCC unroll 20
  for (int k = terms - 2; k >= 0; --k) sum = sum * (s * s) + Real{2} / (2 * k + 1);
  return s * sum;
}

template <class Real>
KERAS_RNN_INLINE Vec<Real> log(Vec<Real> x) {
  using Limits = std::numeric_limits<Real>;
  constexpr int bits = ExpConstants<Real>::kMantissaBits;
  constexpr Real whole = 1LL << bits, ln2 = 0.693147180559945309417232121458176568L;
  const Bits<Real> one = (Bits<Real>)splat(Real{1}),
                   root_half = (Bits<Real>)splat(Real(0.70710678118654752440));
  // x = 2^n * m, with m between the roots of 1/2 and 2.
  const Bits<Real> exponent = ((Bits<Real>)x + (one - root_half)) >> bits;
  const Vec<Real> m = (Vec<Real>)((Bits<Real>)x - (exponent << bits) + one);
  const Vec<Real> n = (Vec<Real>)(exponent | (Bits<Real>)splat(whole)) -
                      (whole + ExpConstants<Real>::kExponentBias);
  constexpr int terms = sizeof(Real) == 4 ? 5 : 10;
  const Vec<Real> y = n * ln2 + log_series<Real, terms>((m - Real{1}) / (m + Real{1}));
  const Vec<Real> beyond = x == Real{0} ? splat(-Limits::infinity()) : splat(Limits::quiet_NaN());
  return x < Limits::infinity() ? (x > Real{0} ? y : beyond) : x;
}

// The second term is what rounding 1 + x has lost.
template <class Real>
KERAS_RNN_INLINE Vec<Real> log1p(Vec<Real> x) {
  const Vec<Real> u = x + Real{1};
  return log<Real>(u) + (abs<Real>(x) < Real{1} ? (x - (u - Real{1})) / u : Vec<Real>{});
}

// log(1 + e) = log_series(e / (2 + e)), and e is at most 1.
template <class Real>
KERAS_RNN_INLINE Vec<Real> softplus(Vec<Real> x) {
  const Vec<Real> e = exp<Real>(-abs<Real>(x));
  constexpr int terms = sizeof(Real) == 4 ? 7 : 16;
  return (x < Real{0} ? Vec<Real>{} : x) + log_series<Real, terms>(e / (e + Real{2}));
}

// tanh of an odd polynomial that was fitted for the least relative error, 1e-7, up to 4.
KERAS_RNN_INLINE Vec<float> erf(Vec<float> x) {
  constexpr float kCoefficients[] = {1.41884871e-7f,  -5.6688601e-6f,  8.76387496e-5f,
                                     -6.19786332e-4f, -1.91831022e-4f, 0.102769057f,
                                     1.12837927f};
  x = clamp<float>(x, -4.5, 4.5);
  Vec<float> sum = {};
#pragma GCC unroll 7
  for (float coefficient : kCoefficients) sum = sum * (x * x) + coefficient;
  return tanh<float>(x * sum);
}

// exp(-x^2) times a polynomial that was fitted likewise, up to 10. Rounding x^2 adds to the error.
KERAS_RNN_INLINE Vec<float> erfc(Vec<float> x) {
  constexpr float kCoefficients[] = {0.0122834602f, -0.0679769684f, 0.0464646107f, 0.0974247516f,
                                     -0.102966326f, -0.172025954f,  0.14574385f,   0.558943115f,
                                     0.687160922f,  0.510791357f};
  const Vec<float> t = 2.0f / (2.0f + abs<float>(x));
  Vec<float> sum = {};
#pragma GCC unroll 10
  for (float coefficient : kCoefficients) sum = sum * (t - 0.5f) + coefficient;
  const Vec<float> tail = exp<float>(-x * x) * (t * sum);
  return x < 0.0f ? 2.0f - tail : tail;
}

// sin(x), or cos(x), which is a sine a quarter of a turn later.
template <bool is_cosine>
KERAS_RNN_INLINE Vec<float> wave(Vec<float> x) {
  // Up to this size, a count of half turns times each of the first three parts of pi is exact.
  constexpr float kLargest = 4096;
  constexpr float kParts[] = {3.140625f, 9.670257568359375e-4f, 6.277114152908325e-7f,
                              1.2154201256553421e-10f};
  constexpr float kInverse = 0.318309886183790672f, kShift = is_cosine ? 0.5f : 0;
  const Vec<float> turns = round<float>(x * kInverse + kShift);
  Vec<float> r = x;
#pragma GCC unroll 4
  for (float part : kParts) r -= (turns - kShift) * part;
  Vec<float> sum = splat(1.0f);
#pragma GCC unroll 6
  for (int k = 12; k > 0; k -= 2) sum = 1.0f + sum * (r * r * (-1.0f / (k * (k + 1))));
  const Bits<float> sign_of_odd = (Bits<float>)(turns + 0x1.8p23f) << 31;
  Vec<float> y = (Vec<float>)((Bits<float>)(r * sum) ^ sign_of_odd);
  if constexpr (!is_cosine) y = x == 0.0f ? x : y;  // with its sign
  const Vec<float> is_large = abs<float>(x) > kLargest ? splat(1.0f) : Vec<float>{};
  if (fold<float>(is_large, [](auto a, auto b) { return a + b; })[0] == 0) return y;
  for (Index lane = 0; lane < kLanes<float>; ++lane) {
    if (is_large[lane] != 0) y[lane] = is_cosine ? std::cos(x[lane]) : std::sin(x[lane]);
  }
  return y;
}

KERAS_RNN_INLINE Vec<float> sin(Vec<float> x) { return wave<false>(x); }
KERAS_RNN_INLINE Vec<float> cos(Vec<float> x) { return wave<true>(x); }

// The compiler makes one instruction of this, since the build turns errno off.
template <class Real>
KERAS_RNN_INLINE Vec<Real> sqrt(Vec<Real> x) {
  for (Index lane = 0; lane < kLanes<Real>; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// With the sign of the divisor, as in Python.
template <class Real>
Real modulo(Real a, Real b) {
  const Real rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
