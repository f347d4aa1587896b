// A convolution and its two gradients, as matrix products on blocks of units that stay cached.
#pragma once

#include <deque>
#include <functional>

#include "../packing.h"
#include "patches.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Returns the points of the tiles that take the least time, or 0 for plain sums. The pass has so
// many `entries`, which pay for packing the weights, and takes so many `rows` at once.
inline Index choose_points(const Convolution& c, double entries, double rows) {
  // These are in multiply-adds. The first two are for each vector of a plane, and the others for
  // each vector of the weights.
  constexpr double kPlainMove = 24, kTileMove = 16, kPlainPacking = 40, kTilePacking = 100;
  constexpr double kFarLoad = 8;
  const auto time = [&](Index points) {
    const Patching p(c, points);
    const double bytes = 4.0 * p.planes * p.depth * p.width;
    const double packing = (points ? kTilePacking : kPlainPacking) / entries;
    const double loading = bytes > cached_bytes(kVectorBytes) ? kFarLoad / rows : 0;
    const double moving = points ? kTileMove : kPlainMove;
    return p.planes * (p.units_in_row() * (p.depth + moving) + p.depth * (packing + loading));
  };
  Index best = 0;
  for (Index points : {4, 6}) {
    if (points <= c.most_points && has_tiles(c, points) && time(points) < time(best)) best = points;
  }
  return best;
}

// What all threads know of one convolving instruction: its sizes, and its packed weights.
template <class Real>
class Filter {
 public:
  Filter(const Convolution& convolution, Index points, const Real* kernel, Team& team)
      : c(convolution),
        p(c, points),
        movers(movers_for<Real>(p)),
        vectors(divide_up(p.width, kLanes<Real>)),
        strip(p.is_depthwise ? vectors : divide_up(vectors, divide_up(vectors, strip_vectors()))),
        weight_rows(p.is_depthwise ? p.depth / p.channels : p.depth),
        // Reading a run may write on to the end of a vector.
        input_stride(padded<Real>(p.depth + (p.channels % kLanes<Real> ? kLanes<Real> - 1 : 0))),
        block(block_units()),
        fetches(p.points[2] > 1 && output_bytes() > cached_bytes(kVectorBytes) / 2) {
    if (c.opcode == Opcode::kConvolutionGradient) return;
    const bool transposes = c.opcode == Opcode::kTransposedConvolution && !p.is_depthwise;
    weights.resize(p.planes);
    transposes ? transposed_.resize(p.planes) : packed_.resize(p.planes);
    const Index work = p.planes * weight_rows * vectors * kPackingWork;
    const Index shares =
        std::clamp<Index>(work / kWorkPerShare, 1, std::min(team.size(), p.planes));
    team.run_ranges(shares, p.planes, [&](Index begin, Index end) {
      const Scratch<Real> plain(1, weight_rows * p.width);
      const Side<Real> side = as_side<Real>(plain.data, 0, weight_rows, p.width);
      Team alone(1);
      for (Index plane = begin; plane < end; ++plane) {
        plain.clear();
        for_terms(plane, [&](Index row, Index at, Real factor) {
          add_multiple(factor, kernel + at, plain.data + row * p.width);
        });
        weights[plane] = transposes ? transposed_[plane].emplace(side, alone).read_only()
                                    : packed_[plane].emplace(side, alone, true).from_gate(0);
      }
    });
  }

  // Adds the gradients of the planes' weights, one below the other, to that of the kernel.
  void add_gradient(Rows<const Real> planes, Real* kernel) const {
    for (Index plane = 0; plane < p.planes; ++plane) {
      for_terms(plane, [&](Index row, Index at, Real factor) {
        add_multiple(factor, planes[plane * weight_rows + row], kernel + at);
      });
    }
  }

  bool has_far_weights() const {
    return p.planes * weight_rows * vectors * kVectorBytes > cached_bytes(kVectorBytes) / 2;
  }

  // Returns where these weights start, if they are worth fetching early.
  const Real* far_weights(Index plane, Index row, Index vector) const {
    return plane < p.planes && has_far_weights() ? weights[plane].at(row, vector) : nullptr;
  }

  Index input_plane() const { return spread_stride<Real>(block * input_stride); }
  Index output_plane() const { return spread_stride<Real>(block * strip * kLanes<Real>); }

  const Convolution c;
  const Patching p;
  const Movers<Real> movers;
  const Index vectors, strip;  // of the results in a plane: all, and those that are made at once
  const Index weight_rows, input_stride;
  const Index block;  // the units that are made at once
  const bool fetches;
  std::vector<Vectors<const Real>> weights;

 private:
  static constexpr Index kPackingWork = 32;

  Index output_bytes() const {
    return p.units_in_row() * p.tile[1] * p.tile[2] * p.width * sizeof(Real);
  }

  Index strip_vectors() const { return (p.points[2] > 1 ? 256 : 2048) / kVectorBytes; }

  Index block_units() const {
    constexpr Index kBlockBytes = 432 * 1024;
    constexpr Index kRows = 12;  // Whole tiles of the product fill this many.
    const Index bytes = p.planes * (input_stride + strip * kLanes<Real>)*sizeof(Real);
    return std::clamp<Index>(kBlockBytes / bytes / kRows, 2, 8) * kRows;
  }

  void add_multiple(Real factor, const Real* __restrict from, Real* __restrict to) const {
    for (Index k = 0, width = p.width; k < width; ++k) to[k] += factor * from[k];
  }

  // A row of a plane's weights is a sum of multiples of runs of the kernel. This calls
  // use(the row, where a run starts, its factor) for each term.
  template <class Use>
  void for_terms(Index plane, Use use) const {
    const SmallMatrix g = filtering(p.points[2], p.points[2] > 1 ? p.axes[2].taps : 1).weights;
    const Index point = plane / p.groups, first = plane % p.groups * p.width;
    const Index points[] = {0, point / p.points[2], point % p.points[2]};
    const Index taps = p.axes[0].taps * p.axes[1].taps * p.axes[2].taps;
    for (Index tap = 0; tap < taps; ++tap) {
      double factor = 1;
      Index plain_tap = 0;
      for (Index k = 0, later = taps; k < 3; ++k) {
        later /= p.axes[k].taps;
        const Index own = tap / later % p.axes[k].taps;
        if (p.points[k] > 1) factor *= g.at[points[k]][own];
        if (p.points[k] == 1) plain_tap = plain_tap * p.axes[k].taps + own;
      }
      for (Index channel = 0; factor != 0 && channel < c.channels; ++channel) {
        const Index row = tap * c.kernel_channels + c.first_channel + channel;
        use(plain_tap * c.channels + channel, row * c.filters + first, static_cast<Real>(factor));
      }
    }
  }

  std::deque<std::optional<PackedWeights<Real>>> packed_;
  std::deque<std::optional<TransposedWeights<Real>>> transposed_;
};

// One thread's planes, for any of the filters.
template <class Real>
class Workbench {
 public:
  explicit Workbench(const std::deque<Filter<Real>>& filters)
      : inputs_(1, most(filters, [](auto& f) { return f.p.planes * f.input_plane(); })),
        outputs_(1, most(filters, [](auto& f) { return f.p.planes * f.output_plane(); })),
        blanks_(2, most(filters, [](auto& f) { return std::max(f.p.channels, f.c.filters); })) {
    blanks_.clear();
  }

  // Calls work() for each block of the units [begin, end) of these rows.
  template <class Work>
  void for_blocks(const Filter<Real>& filter, const std::vector<Index>& rows, Index begin,
                  Index end, Work work) {
    filter_ = &filter;
    Index blocks = divide_up(end - begin, filter.block);
    const auto list_next = [&] {
      const Index left = end - begin, even = blocks > 0 ? divide_up(left, blocks--) : 0;
      const Index count = std::min(divide_up(even, kTileRows) * kTileRows, left);
      list_segments(rows, begin, count, next_segments_);
      begin += count;
    };
    for (list_next(); !next_segments_.empty(); work()) {
      segments_.swap(next_segments_);
      units_ = segments_.back().slot + segments_.back().count;
      list_next();
    }
  }

  void convolve(Rows<Real> x, Rows<const Real> addend, Index addend_stride, Rows<Real> y) {
    const Filter<Real>& f = *filter_;
    const Planes<Real> patches = read_inputs(x);
    const Rows<Real> own = in_place(y, f.p.width);
    const Rows<const Real> added = in_place(addend, addend_stride);
    const bool is_direct = is_aligned(own) && is_aligned(added);
    for (Index first = 0; first < f.vectors; first += f.strip) {
      const Index count = std::min(f.strip, f.vectors - first);
      want(segments_, y.read_only(), first);
      if (addend_stride > 0) want(segments_, addend, first);
      for (Index plane = 0; plane < f.p.planes; ++plane) {
        fetch_share(plane);
        const Rows<Real> a = patches[plane];
        const Rows<Real> c = is_direct ? own.from(0, first * lanes) : outputs()[plane];
        const Vectors<const Real> b = f.weights[plane].from(0, first);
        if (f.p.is_depthwise) {
          multiply_by_channel(a, b, c);
        } else {
          multiply<Real>({units_,
                          f.p.depth,
                          count,
                          {a.data, a.stride, 1},
                          b,
                          is_direct ? as_vectors(added).from(0, first) : zeros<Real>(),
                          as_vectors(c),
                          f.far_weights(plane + 1, 0, first)},
                         nullptr);
        }
      }
      if (!is_direct) move_outputs(f.movers.write_outputs, y, first, count, addend, addend_stride);
    }
  }

  void add_transposed(Rows<Real> d, Rows<Real> x) {
    const Filter<Real>& f = *filter_;
    for (Index first = 0; first < f.vectors; first += f.strip) {
      const Index count = std::min(f.strip, f.vectors - first);
      const Planes<Real> results = read_outputs(d, first, count);
      want_next(d, first, 0, f.vectors);
      for (Index plane = 0; plane < f.p.planes; ++plane) {
        fetch_share(plane);
        const Rows<Real> a = results[plane];
        const Vectors<Real> c = as_vectors(inputs()[plane]);
        if (f.p.is_depthwise) {
          spread_by_channel(a, f.weights[plane], inputs()[plane]);
        } else {
          multiply<Real>({units_,
                          columns(first, count),
                          divide_up(f.p.depth, lanes),
                          {a.data, a.stride, 1},
                          f.weights[plane].from(first * lanes, 0),
                          first == 0 ? zeros<Real>() : c.read_only(),
                          c,
                          f.far_weights(plane + 1, first * lanes, 0)},
                         nullptr);
        }
      }
    }
    move_inputs(f.movers.add_to_inputs, x);
  }

  // Adds to the vectors [begin, end) of `totals`, which holds the planes one below the other.
  void add_gradient(Rows<Real> x, Rows<Real> d, Vectors<Real> totals, Index begin, Index end) {
    const Filter<Real>& f = *filter_;
    const Planes<Real> patches = read_inputs(x);
    for (Index first = begin; first < end; first += f.strip) {
      const Index count = std::min(f.strip, end - first);
      const Planes<Real> results = read_outputs(d, first, count);
      want_next(d, first, begin, end);
      for (Index plane = 0; plane < f.p.planes; ++plane) {
        fetch_share(plane);
        const Rows<Real> a = patches[plane];
        const Vectors<const Real> b = as_vectors(results[plane].read_only());
        const Vectors<Real> c = totals.from(plane * f.weight_rows, first);
        if (f.p.is_depthwise) {
          add_by_channel(a.from(0, first * lanes), b, c, count);
        } else {
          // This b is near. Naming it again has the product fetch the totals early.
          multiply<Real>({f.p.depth,
                          units_,
                          count,
                          {a.data, 1, a.stride},
                          b,
                          c.read_only(),
                          c,
                          f.has_far_weights() ? b.data : nullptr},
                         nullptr);
        }
      }
    }
  }

  Rows<const Real> no_addend() const { return {blanks_.data, 0}; }

 private:
  static constexpr Index lanes = kLanes<Real>;

  template <class Size>
  static Index most(const std::deque<Filter<Real>>& filters, Size size) {
    Index found = 0;
    for (const auto& filter : filters) found = std::max(found, size(filter));
    return found + lanes;
  }

  void list_segments(const std::vector<Index>& rows, Index first, Index count,
                     std::vector<Segment>& to) const {
    const Patching& p = filter_->p;
    to.clear();
    for (Index slot = 0; slot < count; slot += to.back().count) {
      Segment& s = to.emplace_back();
      Index rest = first + slot;
      for (int k = 2; k >= 0; --k) s.unit[k] = rest % p.units[k], rest /= p.units[k];
      s.image = rest % p.images, s.row = rows[rest / p.images];
      s.slot = slot, s.count = std::min(p.units[2] - s.unit[2], count - slot);
    }
  }

  // Large results are far from the core, and a transformation would only wait for them. So those
  // that the next one meets are noted here, and asked for bit by bit between the products.
  void want(const std::vector<Segment>& segments, Rows<const Real> y, Index first) {
    const Patching& p = filter_->p;
    if (!filter_->fetches) return;
    for (const Segment& s : segments) {
      const Index begin = s.unit[2] * p.tile[2];
      const Index end = std::min(begin + s.count * p.tile[2], p.axes[2].places);
      for (Index i = 0; i < p.tile[1]; ++i) {
        const Index line = p.output_line(s.image, s.unit[0], s.unit[1] * p.tile[1] + i);
        for (Index place = begin; line >= 0 && place < end; ++place) {
          wanted_.push_back(y[s.row] + (line + place) * p.width + first * lanes);
        }
      }
    }
  }

  void want_next(Rows<Real> d, Index first, Index begin, Index end) {
    const bool is_last = first + filter_->strip >= end;
    want(is_last ? next_segments_ : segments_, d.read_only(),
         is_last ? begin : first + filter_->strip);
  }

  void fetch_share(Index plane) {
    const Index size = wanted_.size(), planes = filter_->p.planes;
    if (size == 0) return;
    const Index share = divide_up(size, planes), count = filter_->strip * lanes;
    for (Index i = plane * share; i < std::min((plane + 1) * share, size); ++i) {
      for (Index k = 0; k < count; k += kCacheLine / sizeof(Real)) {
        __builtin_prefetch(wanted_[i] + k, 0, /*to L2*/ 2);
      }
    }
    if (plane + 1 == planes) wanted_.clear();
  }

  Planes<Real> inputs() const {
    return {inputs_.data, filter_->input_plane(), filter_->input_stride};
  }
  Planes<Real> outputs() const {
    return {outputs_.data, filter_->output_plane(), filter_->strip * lanes};
  }
  Index columns(Index first, Index count) const {
    return std::min(count * lanes, filter_->p.width - first * lanes);
  }

  // Returns the block's places of images whose places are its units, if those are a matrix as they
  // are, and otherwise nothing.
  template <class Number>
  Rows<Number> in_place(Rows<Number> images, Index stride) const {
    const Patching& p = filter_->p;
    const Segment& s = segments_.front();
    if (p.planes > 1 || p.is_depthwise || s.row != segments_.back().row) return {};
    const Index place = p.output_line(s.image, s.unit[0], s.unit[1]) + s.unit[2];
    return {images[s.row] + place * stride, stride};
  }

  template <class Number>
  static bool is_aligned(Rows<Number> rows) {
    return rows.data && address_of(rows.data) % kVectorBytes == 0 && rows.stride % lanes == 0;
  }

  Planes<Real> read_inputs(Rows<Real> x) const {
    const Patching& p = filter_->p;
    const Rows<Real> own = p.is_pointwise ? in_place(x, p.channels) : Rows<Real>{};
    if (own.data) return {own.data, 0, own.stride};
    move_inputs(filter_->movers.read_inputs, x);
    return inputs();
  }

  Planes<Real> read_outputs(Rows<Real> d, Index first, Index count) const {
    const Rows<Real> own = in_place(d, filter_->p.width);
    if (is_aligned(own)) return {own.data + first * lanes, 0, own.stride};
    move_outputs(filter_->movers.read_outputs, d, first, count);
    return outputs();
  }

  void move_inputs(typename Movers<Real>::Function move, Rows<Real> x) const {
    for (const Segment& s : segments_) {
      move(filter_->p, {s, x[s.row], inputs(), blanks_[0], blanks_[1]});
    }
  }

  void move_outputs(typename Movers<Real>::Function move, Rows<Real> y, Index first, Index count,
                    Rows<const Real> addend = {}, Index addend_stride = 0) const {
    if (!addend.data) addend = no_addend();
    for (const Segment& s : segments_) {
      move(filter_->p, {s, y[s.row], outputs(), blanks_[0], blanks_[1], first * lanes,
                        columns(first, count), addend[s.row], addend_stride});
    }
  }

  // These three stand for the products of a depthwise convolution, in which no channels mix.
  void multiply_by_channel(Rows<Real> x, Vectors<const Real> weights, Rows<Real> y) const {
    const Index taps = filter_->weight_rows, channels = filter_->p.channels;
    for (Index unit = 0; unit < units_; ++unit) {
      for (Index c = 0; c < channels; c += lanes) {
        Vec<Real> sum = {};
        for (Index tap = 0; tap < taps; ++tap) {
          sum += load(x[unit] + tap * channels + c) * vector_at(weights.at(tap, c / lanes));
        }
        vector_at(y[unit] + c) = sum;
      }
    }
  }

  void spread_by_channel(Rows<Real> d, Vectors<const Real> weights, Rows<Real> x) const {
    const Index taps = filter_->weight_rows, channels = filter_->p.channels;
    for (Index unit = 0; unit < units_; ++unit) {
      for (Index tap = 0; tap < taps; ++tap) {
        for (Index c = 0; c < channels; c += lanes) {
          store(vector_at(d[unit] + c) * vector_at(weights.at(tap, c / lanes)), lanes,
                x[unit] + tap * channels + c);
        }
      }
    }
  }

  void add_by_channel(Rows<Real> x, Vectors<const Real> d, Vectors<Real> totals,
                      Index vectors) const {
    for (Index tap = 0; tap < filter_->weight_rows; ++tap) {
      for (Index v = 0; v < vectors; ++v) {
        const Rows<Real> own = x.from(0, tap * filter_->p.channels + v * lanes);
        Vec<Real> sum = {};
        for (Index unit = 0; unit < units_; ++unit)
          sum += load(own[unit]) * vector_at(d.at(unit, v));
        vector_at(totals.at(tap, v)) += sum;
      }
    }
  }

  const Scratch<Real> inputs_, outputs_, blanks_;
  const Filter<Real>* filter_ = nullptr;
  Index units_ = 0;
  std::vector<Segment> segments_, next_segments_;
  std::vector<const Real*> wanted_;
};

// Runs the convolving instructions of one part, and keeps its gradients of their weights.
template <class Real>
class Convolver {
 public:
  Convolver(const std::deque<Filter<Real>>& filters, Team& team) : filters_(filters), team_(team) {
    for (const auto& f : filters) {
      auto& totals = totals_.emplace_back();
      if (f.c.opcode != Opcode::kConvolutionGradient) continue;
      totals.emplace(f.p.planes * f.weight_rows, f.vectors * kLanes<Real>);
    }
    for (Index i = 0; i < team.size() && !filters.empty(); ++i) benches_.emplace_back(filters);
  }

  void begin() const {
    for (const auto& totals : totals_) {
      if (totals) totals->clear();
    }
  }

  void run(const Instruction& i, const Frame<Real>& f) {
    const Filter<Real>& filter = filters_[i.layout];
    if (i.opcode == Opcode::kTransposedConvolution) return transposed(filter, i, f);
    // A state begins as zeros, which need no product.
    const Rows<Real> x = f[i.from[0]];
    const Index size = filter.c.inputs();
    choose_rows(f.rows, [&](Index row) { return has_numbers(x[row], size); });
    i.opcode == Opcode::kConvolution ? convolve(filter, i, f) : add_gradient(filter, i, f);
  }

  // Adds what this part has found to a parameter's gradient.
  void add_gradient_of(Index parameter, Real* gradient) const {
    for (std::size_t i = 0; i < filters_.size(); ++i) {
      if (!totals_[i] || filters_[i].c.parameter != parameter) continue;
      filters_[i].add_gradient(totals_[i]->read_only(), gradient);
    }
  }

 private:
  template <class Condition>
  void choose_rows(Index count, Condition is_wanted) {
    rows_.clear(), other_rows_.clear();
    for (Index row = 0; row < count; ++row) (is_wanted(row) ? rows_ : other_rows_).push_back(row);
  }

  Index units(const Filter<Real>& filter) const { return rows_.size() * filter.p.units_in_row(); }

  Index shares(const Filter<Real>& filter, Index most) const {
    const double work = 1.0 * units(filter) * filter.p.planes * filter.weight_rows * filter.vectors;
    return std::max<Index>(std::min<double>(work / kWorkPerShare, std::min(team_.size(), most)), 1);
  }

  void convolve(const Filter<Real>& filter, const Instruction& i, const Frame<Real>& f) {
    const bool adds = i.from[1].area != kAbsent;
    const Rows<const Real> addend = adds ? f[i.from[1]].read_only() : benches_[0].no_addend();
    const Index filters = filter.c.filters, stride = adds && !i.from[1].is_scalar ? filters : 0;
    const auto keep_addend = [&](Index row, Index place) {
      copy_row(addend[row] + place * stride, filters, f[i.to][row] + place * filters);
    };
    for (Index row : other_rows_) {
      for (Index place = 0; place < i.width / filters; ++place) keep_addend(row, place);
    }
    const Index all = units(filter), count = shares(filter, all / kTileRows);
    team_.run(count, [&](Index share) {
      Workbench<Real>& bench = benches_[share];
      bench.for_blocks(filter, rows_, all * share / count, all * (share + 1) / count,
                       [&] { bench.convolve(f[i.from[0]], addend, stride, f[i.to]); });
    });
    if (filter.p.points[2] < kMostPoints) return;
    for (Index row : rows_) {
      for_empty_windows(filter.p, f[i.from[0]][row], [&](Index place) { keep_addend(row, place); });
    }
  }

  // A tile's results take rounding errors from outside their windows. Where a window holds only
  // zeros, those would decide the gradient of a ReLU. This calls use(the place) for each such one.
  template <class Use>
  void for_empty_windows(const Patching& p, const Real* x, Use use) {
    const auto &a = p.axes[0], &b = p.axes[1], &c = p.axes[2];
    is_filled_.resize(p.images * a.size * b.size * c.size);
    for (char& is_filled : is_filled_) is_filled = has_numbers(x, p.channels), x += p.channels;
    if (std::find(is_filled_.begin(), is_filled_.end(), 0) == is_filled_.end()) return;
    for (Index line = 0; line < p.images * a.places * b.places; ++line) {
      const Index image = line / b.places / a.places;
      const Index d = line / b.places % a.places * a.stride - a.before;
      const Index h = line % b.places * b.stride - b.before;
      has_met_.assign(c.size, 0);
      for (Index tap = 0; tap < a.taps * b.taps; ++tap) {
        const Index first =
            p.input_line(image, d + tap / b.taps * a.dilation, h + tap % b.taps * b.dilation);
        if (first < 0) continue;
        std::transform(has_met_.begin(), has_met_.end(), is_filled_.begin() + first,
                       has_met_.begin(), std::bit_or<char>());
      }
      const auto at = [&](Index k) { return has_met_.begin() + std::clamp<Index>(k, 0, c.size); };
      for (Index place = 0, first = -c.before; place < c.places; ++place, ++first) {
        const auto end = at(first + c.taps);
        if (std::find(at(first), end, 1) == end) use(line * c.places + place);
      }
    }
  }

  static bool has_numbers(const Real* x, Index count) {
    return std::any_of(x, x + count, [](Real number) { return number != 0; });
  }

  // Neighbouring ranges of units add to the same places, so the even ones go before the odd ones.
  void transposed(const Filter<Real>& filter, const Instruction& i, const Frame<Real>& f) {
    choose_rows(f.rows, [](Index) { return true; });
    for (Index row : rows_) {
      if (i.from[1].area == kAbsent) std::fill_n(f[i.to][row], i.width, Real{0});
      if (i.from[1].area != kAbsent) copy_row(f[i.from[1]][row], i.width, f[i.to][row]);
    }
    const Index all = units(filter);
    const Index count = shares(filter, all / 2 / std::max<Index>(filter.p.reach(), kTileRows));
    const Index passes = count > 1 ? 2 : 1, ranges = count * passes;
    for (Index pass = 0; pass < passes; ++pass) {
      team_.run(count, [&](Index share) {
        Workbench<Real>& bench = benches_[share];
        const Index range = share * passes + pass;
        bench.for_blocks(filter, rows_, all * range / ranges, all * (range + 1) / ranges,
                         [&] { bench.add_transposed(f[i.from[0]], f[i.to]); });
      });
    }
  }

  void add_gradient(const Filter<Real>& filter, const Instruction& i, const Frame<Real>& f) {
    const Index vectors = filter.vectors, count = shares(filter, vectors / 2);
    const Vectors<Real> totals = as_vectors<Real>(*totals_[i.layout]);
    team_.run(count, [&](Index share) {
      Workbench<Real>& bench = benches_[share];
      bench.for_blocks(filter, rows_, 0, units(filter), [&] {
        bench.add_gradient(f[i.from[0]], f[i.from[1]], totals, vectors * share / count,
                           vectors * (share + 1) / count);
      });
    });
  }

  const std::deque<Filter<Real>>& filters_;
  Team& team_;
  std::deque<std::optional<Scratch<Real>>> totals_;
  std::deque<Workbench<Real>> benches_;
  std::vector<Index> rows_, other_rows_;
  std::vector<char> is_filled_, has_met_;
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
