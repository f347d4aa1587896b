/* A `vector` holds LANES numbers: several where GCC or clang has a type for that, and else one. */
#if !defined(__GNUC__) || defined(KERAS_RNN_NO_VECTORS) || (__GNUC__ < 9 && !defined(__clang__))
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#elif defined(__SSE2__) || defined(__aarch64__) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif

/* With -std=c99, GCC would not fuse a multiplication with an addition. */
#if defined(__GNUC__) && !defined(__clang__) && defined(__OPTIMIZE__)
#pragma GCC optimize("fp-contract=fast")
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(LANES * sizeof(real))))
#else
#define INLINE static inline
#define ALIGNED
#endif

#if LANES > 1
typedef float vector __attribute__((vector_size(LANES * 4)));
typedef float unaligned __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int integers __attribute__((vector_size(LANES * 4)));
#define CHOOSE(condition, a, b) \
  ((vector)(((condition) & (integers)(a)) | (~(condition) & (integers)(b))))
#define TRUNCATE(x) __builtin_convertvector(x, integers)
#define TO_VECTOR(n) __builtin_convertvector(n, vector)
#else
typedef real vector;
typedef real unaligned;
typedef int integers;
#define CHOOSE(condition, a, b) ((condition) ? (a) : (b))
#define TRUNCATE(x) ((integers)(x))
#define TO_VECTOR(n) ((vector)(n))
#endif

/* Loops work on whole vectors, so an array has room for one that starts at its last number. */
#define PADDED(count) (((count) + LANES - 1) / LANES * LANES)
#define ROOM(count) (PADDED(count) + (LANES > 1) * LANES)

INLINE vector load(const real* from) { return *(const unaligned*)from; }

INLINE void store(real* to, vector x) { *(unaligned*)to = x; }

INLINE vector all(real x) {
  const vector zeros = {0};
  return x - zeros;
}

/* Sets the room behind so many numbers to zeros. */
INLINE void clear_end(real* array, int count) {
  if (LANES > 1) store(array + PADDED(count) - LANES, all(0));
  if (LANES > 1) store(array + PADDED(count), all(0));
}

INLINE void copy(real* to, const real* from, int count) {
  memcpy(to, from, (size_t)count * sizeof(real));
}

INLINE void fill(real* to, real x, int count) {
  for (int i = 0; i < count; ++i) to[i] = x;
}

/* Comparisons give 1 or 0. NaN goes through all other functions. */
INLINE vector less(vector a, vector b) { return CHOOSE(a < b, all(1), all(0)); }

INLINE vector less_equal(vector a, vector b) { return CHOOSE(a <= b, all(1), all(0)); }

INLINE vector equal(vector a, vector b) { return CHOOSE(a == b, all(1), all(0)); }

INLINE vector where(vector x, vector a, vector b) { return CHOOSE(x != all(0), a, b); }

INLINE vector maximum(vector a, vector b) { return CHOOSE((a < b) | (b != b), b, a); }

INLINE vector minimum(vector a, vector b) { return CHOOSE((b < a) | (b != b), b, a); }

INLINE vector magnitude(vector x) { return CHOOSE(x <= all(0), all(0) - x, x); }

INLINE vector sign(vector x) { return CHOOSE(x > all(0), all(1), CHOOSE(x < all(0), all(-1), x)); }

INLINE vector within(vector x, real limit) {
  return CHOOSE(x > all(limit), all(limit), CHOOSE(x < all(-limit), all(-limit), x));
}

/* This quotient of polynomials was fitted to tanh up to 8.7, and is within 4e-7 of it. */
INLINE vector quick_tanh(vector x) {
  const vector u = x * x, v = u * u;
  const vector above =
      (1 + 0.13403215f * u) + v * (3.5219386e-3f + 2.104376e-5f * u) + v * v * 1.3962079e-8f;
  const vector below =
      (1 + 0.46736538f * u) + v * (0.025977224f + 3.3287567e-4f * u) + v * v * 8.023893e-7f;
  return CHOOSE(u > all(75), CHOOSE(x < all(0), all(-1), all(1)), x * above / below);
}

INLINE vector quick_sigmoid(vector x) { return 0.5f + 0.5f * quick_tanh(0.5f * x); }

INLINE vector bounded_tanh(vector x) { return within(quick_tanh(x), 1); }

/* exp(x) is 2^n exp(r) for a small r. Two powers of 2 let it overflow where it should. */
static vector exponential(vector x) {
  const vector safe = CHOOSE(x == x, within(x, 120), all(0));
  const integers n = TRUNCATE(safe * 1.44269504f + 254.5f), half = n >> 1;
  const vector whole = TO_VECTOR(n - 254), r = safe - whole * 0.693359375f + whole * 2.1219444e-4f;
  const vector tail = 0.041669533f + r * (8.3689215e-3f + r * 1.3751409e-3f);
  const vector near = 1 + r * (1 + r * (0.49999988f + r * (0.16666518f + r * tail)));
  const integers bits[2] = {half << 23, (n - half) << 23};
  vector powers[2];
  memcpy(powers, bits, sizeof powers);
  return CHOOSE(x == x, near * powers[0] * powers[1], x);
}

INLINE vector sigmoid(vector x) { return 1 / (1 + exponential(-x)); }

static real logistic(real x) { return 1 / (1 + MATH(exp)(-x)); }

static real softplus(real x) { return (x > 0 ? x : 0) + MATH(log1p)(MATH(exp)(-MATH(fabs)(x))); }

/* It has the sign of the divisor, as in Python. */
static real modulo(real a, real b) {
  const real rest = MATH(fmod)(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* y = start + x @ w for `count` vectors of columns, at most 12. The sums stay in registers. With
 * few of them, rows take turns among several sets, so that no addition waits for the one before. */
#define EACH_SUM(use) use(0) use(1) use(2) use(3) use(4) use(5) EACH_LATER_SUM(use)
#define EACH_LATER_SUM(use) use(6) use(7) use(8) use(9) use(10) use(11)
#define BEGIN(k) sums[k] = start && k < count ? load(start + k * LANES) : all(0);
#define ADD(k) \
  if (k < count * left) sums[k] += x[k / count] * load(w + k / count * stride + k % count * LANES);
#define JOIN(k) \
  if (k >= count && k < count * sets) sums[k % count] += sums[k];
#define END(k) \
  if (k < count) store(y + k * LANES, sums[k]);
INLINE void multiply_some(real* y, const real* start, const real* x, const real* w, int rows,
                          int stride, int count) {
  const int sets = LANES == 1 ? 1 : count < 3 ? 4 : 12 / count;
  vector sums[12];
  int left = sets;
  EACH_SUM(BEGIN)
  for (const real* end = x + rows / sets * sets; x != end; x += sets, w += sets * stride) {
    EACH_SUM(ADD)
  }
  left = rows % sets;
  EACH_SUM(ADD)
  EACH_SUM(JOIN)
  EACH_SUM(END)
}

/* y = start + x @ w, where `start` may be null, and w is [rows][PADDED(columns)]. */
INLINE void multiply(real* y, const real* start, const real* x, const real* w, int rows,
                     int columns) {
  const int stride = PADDED(columns), count = stride / LANES, whole = count / 12 * 12 * LANES;
  for (int i = 0; i < whole; i += 12 * LANES) {
    multiply_some(y + i, start ? start + i : start, x, w + i, rows, stride, 12);
  }
  if (count % 12) {
    multiply_some(y + whole, start ? start + whole : start, x, w + whole, rows, stride, count % 12);
  }
}

/* These work along the middle axis of (outer, count, inner). */
INLINE void spread(real* y, const real* x, int outer, int count, int inner) {
  for (int i = 0; i < outer; ++i) {
    for (int k = 0; k < count; ++k) copy(y + (i * count + k) * inner, x + i * inner, inner);
  }
}

INLINE void add_up(real* y, const real* x, int outer, int count, int inner) {
  for (int i = 0; i < outer; ++i, x += count * inner, y += inner) {
    copy(y, x, inner);
    for (int k = 1; k < count; ++k) {
      for (int j = 0; j < inner; ++j) y[j] += x[k * inner + j];
    }
  }
}

INLINE void largest(real* y, const real* x, int outer, int count, int inner) {
  for (int i = 0; i < outer; ++i, x += count * inner, y += inner) {
    copy(y, x, inner);
    for (int k = 1; k < count; ++k) {
      for (int j = 0; j < inner; ++j) {
        const real next = x[k * inner + j];
        y[j] = y[j] < next || next != next ? next : y[j];
      }
    }
  }
}

static void running_sum(real* y, const real* x, int outer, int count, int inner, int backwards) {
  for (int i = 0; i < outer * inner; ++i) {
    real sum = 0;
    for (int k = 0; k < count; ++k) {
      const int at = (i / inner * count + (backwards ? count - 1 - k : k)) * inner + i % inner;
      y[at] = sum += x[at];
    }
  }
}

/* Gives each line's positions, from its largest number down. Equal ones keep their order. */
static void sort(real* y, const real* x, int outer, int count) {
  for (int i = 0; i < outer; ++i, x += count, y += count) {
    for (int k = 0; k < count; ++k) {
      int at = k;
      for (; at > 0 && !(x[(int)y[at - 1]] >= x[k]); --at) y[at] = y[at - 1];
      y[at] = (real)k;
    }
  }
}

/* Joins `count` runs that start `stride` apart. */
INLINE void copy_runs(real* y, const real* x, int count, int run, int stride) {
  for (int i = 0; i < count; ++i) copy(y + i * run, x + i * stride, run);
}

INLINE int is_index(real x, int count) { return x >= 0 && x < (real)count; }

/* Returns whether all places are below `size`. */
static int pick(real* y, const real* x, const real* places, int count, int size) {
  for (int i = 0; i < count; ++i) {
    if (!is_index(places[i], size)) return 0;
    y[i] = x[(int)places[i]];
  }
  return 1;
}

/* Multiplies `count` pairs of matrices. Bit k of `transposed` says how operand k is stored. */
INLINE void multiply_pairs(real* y, const real* a, const real* b, int count, int rows, int depth,
                           int columns, int transposed) {
  fill(y, 0, count * rows * columns);
  for (int n = 0; n < count; ++n, a += rows * depth, b += depth * columns) {
    for (int i = 0; i < rows; ++i, y += columns) {
      for (int k = 0; k < depth; ++k) {
        const real x = a[transposed & 1 ? k * rows + i : i * depth + k];
        for (int j = 0; j < columns; ++j) {
          y[j] += x * b[transposed & 2 ? j * depth + k : k * columns + j];
        }
      }
    }
  }
}

/* Copies a frame of a sequence that has `length` of them. All others are the `padding`. */
INLINE void take_padded(real* to, const real* x, int at, int length, int size, real padding) {
  if (at >= 0 && at < length) {
    copy(to, x + at * size, size);
  } else {
    fill(to, padding, size);
  }
}

INLINE int mirrored(int at, int length) {
  return at < 0 ? -at : at < length ? at : 2 * (length - 1) - at;
}

/* A stream keeps `count` earlier frames in a ring, whose oldest one the next replaces. */
INLINE const real* frame_at(const real* x, int at, const real* ring, int oldest, int count,
                            int size) {
  return at >= 0 ? x + at * size : ring + (oldest + at + (oldest + at < 0) * count) * size;
}

INLINE void remember(real* ring, int* oldest, int count, const real* x, int length, int size) {
  for (int at = length > count ? length - count : 0; at < length; ++at) {
    copy(ring + *oldest * size, x + at * size, size);
    *oldest = *oldest + 1 == count ? 0 : *oldest + 1;
  }
}
