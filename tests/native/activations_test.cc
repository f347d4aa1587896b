// The vector functions against the C library's, in long double.
#include "activations.h"

#include <cmath>
#include <limits>
#include <random>

#include "check.h"
#include "program/functions.h"

namespace {

namespace target = keras_rnn::KERAS_RNN_TARGET;
using target::ExpConstants;

template <class Real, class Ours, class Exact>
void check_error(const char* name, Ours ours, Exact exact) {
  using Limits = std::numeric_limits<Real>;
  const long double floor = std::exp(-static_cast<long double>(ExpConstants<Real>::kLimit));
  std::mt19937 random(1);
  std::uniform_real_distribution<double> uniform(-1, 1);
  double worst = 0;
  for (int i = 0; i < 400000; ++i) {
    // The steep middle, the whole range, and every magnitude down to nearly nothing.
    const double u = uniform(random);
    const double scale[] = {3, 20, 1.1 * ExpConstants<Real>::kLimit,
                            std::exp(40 * uniform(random) - 35)};
    const Real x = u * scale[i / 16 % 4];
    const long double expected = exact(x);
    const Real actual = ours(target::splat(x))[i % target::kLanes<Real>];
    CHECK(std::fabs(actual) <= 1, "%s(%.17g)", name, x);
    if (std::fabs(expected) <= floor) {
      CHECK(std::fabs(actual) <= 1.01 * floor, "%s(%.17g)", name, x);
      continue;
    }
    const long double ulp = std::ldexp(1.0L, std::ilogb(expected) + 1 - Limits::digits);
    const double error = std::fabs(actual - expected) / ulp;
    CHECK(error <= 4, "%s(%.17g) is off by %g ulp", name, x, error);
    worst = std::max(worst, error);
  }
  for (Real x : {Limits::infinity(), -Limits::infinity(), Limits::max(), -Limits::max(), Real{0}}) {
    CHECK(std::fabs(ours(target::splat(x))[0] - exact(x)) <= 1.01 * floor, "%s(%g)", name, x);
  }
  CHECK(std::isnan(ours(target::splat(Limits::quiet_NaN()))[0]), "%s(NaN)", name);
  std::printf("%s, %zu bits: at most %.2f ulp\n", name, 8 * sizeof(Real), worst);
}

template <class Real>
void check_both() {
  check_error<Real>("tanh", target::tanh<Real>, [](long double x) { return std::tanh(x); });
  check_error<Real>("sigmoid", target::sigmoid<Real>,
                    [](long double x) { return 1 / (1 + std::exp(-x)); });
}

// `slack` is for a function that magnifies the rounding of something inside it.
template <class Real, class Ours, class Exact>
void check_function(const char* name, Ours ours, Exact exact, double ulps = 8, double slack = 0) {
  using Limits = std::numeric_limits<Real>;
  std::mt19937 random(1);
  std::uniform_real_distribution<double> uniform(-1, 1);
  const Real special[] = {
      0, 1, 0.5, 1.5, 2.5, Limits::infinity(), Limits::max(), Limits::quiet_NaN()};
  for (int i = 0; i < 100000; ++i) {
    const double scale[] = {1, 5, 1.1 * ExpConstants<Real>::kLimit, std::exp(70 * uniform(random))};
    const Real x = i < 16 ? special[i / 2] * (i % 2 ? -1 : 1) : uniform(random) * scale[i % 4];
    const long double expected = exact(static_cast<long double>(x));
    const Real actual = ours(target::splat(x))[i % target::kLanes<Real>];
    if (actual == static_cast<Real>(expected) || (expected != expected && actual != actual))
      continue;
    const long double units = ulps + slack * std::fmin(x * x, 100);
    const long double limit = units * Limits::epsilon() / 2 * std::fabs(expected) + Limits::min();
    CHECK(std::fabs(actual - expected) <= limit, "%s(%.17g) is %.17g", name, x, actual);
  }
}

template <class Real>
void check_functions() {
#define CHECK_FUNCTION(ours, exact, ...)                                                        \
  check_function<Real>(                                                                         \
      #ours, [](auto x) { return target::ours<Real>(x); }, [](long double x) { return exact; }, \
      __VA_ARGS__)
  CHECK_FUNCTION(abs, std::fabs(x), 0);
  CHECK_FUNCTION(floor, std::floor(x), 0);
  CHECK_FUNCTION(round, std::nearbyint(x), 0);
  CHECK_FUNCTION(sqrt, std::sqrt(x), 1);
  CHECK_FUNCTION(exp, std::exp(x), 8);
  CHECK_FUNCTION(expm1, std::expm1(x), 8);
  CHECK_FUNCTION(log, std::log(x), 8);
  CHECK_FUNCTION(log1p, std::log1p(x), 8);
  CHECK_FUNCTION(softplus, x > 100 ? x : std::log1p(std::exp(x)), 8);
#undef CHECK_FUNCTION
}

}  // namespace

void test_activations() {
  check_functions<float>();
  check_functions<double>();
  check_function<float>(
      "erf", [](auto x) { return target::erf(x); }, [](long double x) { return std::erf(x); });
  check_function<float>(
      "erfc", [](auto x) { return target::erfc(x); }, [](long double x) { return std::erfc(x); },
      12, 1);
  check_function<float>(
      "sin", [](auto x) { return target::sin(x); }, [](long double x) { return std::sin(x); });
  check_function<float>(
      "cos", [](auto x) { return target::cos(x); }, [](long double x) { return std::cos(x); });
  check_both<float>();
  check_both<double>();
}
