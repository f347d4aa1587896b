// Winograd's minimal filtering, which convolves a tile with fewer multiplications.
//
// Along one axis, y = A^T ((G w) * (B^T x)). That evaluates two polynomials at some points,
// multiplies the values, and interpolates. The gradients take the transposes of the same matrices.
#pragma once

#include "../vector.h"

namespace keras_rnn::KERAS_RNN_TARGET {

constexpr int kMostPoints = 6;

struct SmallMatrix {
  int rows, columns;
  double at[kMostPoints][kMostPoints];

  constexpr SmallMatrix transposed() const {
    SmallMatrix made{columns, rows, {}};
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) made.at[j][i] = at[i][j];
    }
    return made;
  }
};

struct Filtering {
  SmallMatrix inputs, weights, outputs;  // B^T, G and A^T
};

// The last point is infinity. With one point and one tap, nothing is transformed.
constexpr Filtering filtering(int points, int taps) {
  // In float32 these six err under three times as much as a plain sum, and whole numbers six times.
  const double small = points == 4 ? 1 : 0.625, finite[] = {0, small, -small, 1.5, -1.5};
  const int last = points - 1, places = points - taps + 1;
  Filtering made{{points, points, {}}, {points, taps, {}}, {places, points, {}}};
  for (int j = 0; j < points; ++j) {
    double scale = 1, power = 1;
    auto& polynomial = made.inputs.at[j];  // It is zero at every other point.
    polynomial[0] = 1;
    for (int other = 0; other < last; ++other) {
      if (other == j) continue;
      for (int k = last; k >= 0; --k) {
        polynomial[k] = (k > 0 ? polynomial[k - 1] : 0) - finite[other] * polynomial[k];
      }
      if (j < last) scale *= finite[j] - finite[other];
    }
    for (int k = 0; j < last && k < points; ++k, power *= finite[j]) {
      if (k < taps) made.weights.at[j][k] = power / scale;
      if (k < places) made.outputs.at[k][j] = power;
    }
  }
  made.weights.at[last][taps - 1] = made.outputs.at[places - 1][last] = 1;
  return made;
}

template <int points, int taps>
struct Winograd {
  static constexpr int kPoints = points, kPlaces = points - taps + 1;
  static constexpr SmallMatrix kFromInputs = filtering(points, taps).inputs;
  static constexpr SmallMatrix kToInputs = kFromInputs.transposed();
  static constexpr SmallMatrix kToOutputs = filtering(points, taps).outputs;
  static constexpr SmallMatrix kFromOutputs = kToOutputs.transposed();
};

// to = matrix * from. Once the loops are unrolled, the zeros and ones of the matrix cost nothing.
template <class Real, const SmallMatrix& matrix>
KERAS_RNN_INLINE void transform_line(const Vec<Real>* from, Vec<Real>* to) {
#pragma GCC unroll 6
  for (int i = 0; i < matrix.rows; ++i) {
    Vec<Real> sum = -Vec<Real>{};  // The compiler may drop a term that is minus zero.
#pragma GCC unroll 6
    for (int j = 0; j < matrix.columns; ++j) {
      if (matrix.at[i][j] == 1) sum += from[j];
    }
#pragma GCC unroll 6
    for (int j = 0; j < matrix.columns; ++j) {
      const Real factor = matrix.at[i][j];
      if (factor != 0 && factor != 1) sum += factor * from[j];
    }
    to[i] = sum;
  }
}

// Computes down * tile * across^T. `get` and `put` take a vector's number in row-major order.
template <class Real, const SmallMatrix& down, const SmallMatrix& across, class Get, class Put>
KERAS_RNN_INLINE void transform_tile(Get get, Put put) {
  Vec<Real> columns[across.columns][down.rows], from[kMostPoints], to[kMostPoints];
#pragma GCC unroll 6
  for (int j = 0; j < across.columns; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < down.columns; ++i) from[i] = get(i * across.columns + j);
    transform_line<Real, down>(from, columns[j]);
  }
#pragma GCC unroll 6
  for (int i = 0; i < down.rows; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < across.columns; ++j) from[j] = columns[j][i];
    transform_line<Real, across>(from, to);
#pragma GCC unroll 6
    for (int j = 0; j < across.rows; ++j) put(i * across.rows + j, to[j]);
  }
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
