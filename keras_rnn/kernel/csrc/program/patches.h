// Moves images to and from the matrices whose products make a convolution.
//
// A unit is one place of the result, or one of Winograd's tiles. Each unit is a row in every plane,
// and each plane has weights of its own: there is one for each group, or for each point of a tile.
#pragma once

#include "../product.h"
#include "boxes.h"
#include "winograd.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Tiles cover the last axis, and the one before if it is swept alike.
inline bool may_tile(const Convolution& c, int axis) {
  const Convolution::Axis& a = c.axes[axis];
  return axis > 0 && a.taps == c.axes[2].taps && a.dilation == 1 && a.stride == 1;
}

inline bool has_tiles(const Convolution& c, Index points) {
  const Index taps = c.axes[2].taps;
  return c.groups == 1 && may_tile(c, 2) && (taps == 3 || (taps == 5 && points == 6));
}

// The sizes of a convolution's matrices, with tiles of so many points or with none.
struct Patching {
  Patching(const Convolution& c, Index tile_points)
      : is_depthwise(c.groups > 1 && c.channels == 1 && c.filters == c.groups),
        groups(is_depthwise ? 1 : c.groups),
        channels(c.channels * c.groups / groups),
        width(c.filters / groups),
        images(c.images),
        planes(groups),
        depth(channels) {
    for (int k = 0; k < 3; ++k) {
      axes[k] = c.axes[k];
      const bool is_tiled = tile_points > 0 && may_tile(c, k);
      points[k] = is_tiled ? tile_points : 1;
      plain_taps[k] = is_tiled ? 1 : axes[k].taps;
      tile[k] = is_tiled ? tile_points - axes[k].taps + 1 : 1;
      units[k] = divide_up(axes[k].places, tile[k]);
      planes *= points[k], depth *= plain_taps[k];
      const auto [size, places, taps, dilation, stride, before] = axes[k];
      is_pointwise &= size == places && taps == 1 && stride == 1 && before == 0;
    }
  }

  Index units_in_row() const { return images * units[0] * units[1] * units[2]; }

  // Two units that meet the same input are fewer than this apart.
  Index reach() const {
    Index total = 0;
    for (int k = 0; k < 3; ++k) {
      const Index span = (axes[k].taps - 1) * axes[k].dilation;
      total = total * units[k] + divide_up(span, tile[k] * axes[k].stride);
    }
    return total + 1;
  }

  // Returns where a unit's window begins on an axis, which may be in the padding.
  Index start(int axis, Index unit) const {
    return unit * tile[axis] * axes[axis].stride - axes[axis].before;
  }

  // These count the places before a line of the input or the result. Outside, they give -1.
  Index input_line(Index image, Index d, Index h) const {
    const bool is_inside = 0 <= d && d < axes[0].size && 0 <= h && h < axes[1].size;
    return is_inside ? ((image * axes[0].size + d) * axes[1].size + h) * axes[2].size : -1;
  }
  Index output_line(Index image, Index d, Index h) const {
    if (h >= axes[1].places) return -1;
    return ((image * axes[0].places + d) * axes[1].places + h) * axes[2].places;
  }

  const bool is_depthwise;              // Then all channels count as one group.
  const Index groups, channels, width;  // The last two are those of one group.
  const Index images;
  Index planes, depth;
  bool is_pointwise = true;  // Each window is the place itself.
  Convolution::Axis axes[3];
  Index points[3], plain_taps[3], tile[3], units[3];
};

// Units that follow each other on one line. The first of them is row `slot` of the planes.
struct Segment {
  Index row, image, unit[3], count, slot;
};

template <class Real>
struct Planes {
  Real* data;
  Index plane_stride, row_stride;

  Rows<Real> operator[](Index plane) const { return {data + plane * plane_stride, row_stride}; }
};

// What the units of one segment move between.
template <class Real>
struct Move {
  Segment segment;
  Real* images;  // of its row
  Planes<Real> planes;
  const Real* zeros;  // They stand for any place outside an image,
  Real* waste;        // and this takes what would be written there.
  // On the side of the results, only these columns of each group move.
  Index column = 0, columns = 0;
  const Real* addend = nullptr;
  Index addend_stride = 0;  // from one place to the next
};

// The reads may go on to the end of a vector, on both sides. The writes to images are exact.
template <class Real>
struct Movers {
  using Function = void (*)(const Patching&, const Move<Real>&);
  Function read_inputs, add_to_inputs, read_outputs, write_outputs;
};

template <class Real>
KERAS_RNN_INLINE void copy_vectors(const Real* from, Index count, Real* to) {
  Index k = 0;
  do {
    store(load(from + k), kLanes<Real>, to + k);
  } while ((k += kLanes<Real>) < count);
}

// Each unit is one place, and its row holds the numbers of its window.
template <class Real>
struct Windows {
  // Calls use(numbers of the image or `outside`, their count, their place in a plane).
  template <class Pointer, class Use>
  static KERAS_RNN_INLINE void for_runs(const Patching& p, const Move<Real>& m, bool may_join,
                                        Pointer outside, Use use) {
    const Segment& s = m.segment;
    const auto [size, places, taps, dilation, stride, before] = p.axes[2];
    const Index channels = p.channels, step = channels * p.groups, count = s.count;
    const bool joins = may_join && dilation == 1 && p.groups == 1;
    for (Index group = 0; group < p.groups; ++group) {
      Rows<Real> rows = m.planes[group].from(s.slot);
      for (Index i = 0; i < p.axes[0].taps; ++i) {
        for (Index j = 0; j < p.axes[1].taps; ++j, rows.data += taps * channels) {
          const Index line = p.input_line(s.image, p.start(0, s.unit[0]) + i * p.axes[0].dilation,
                                          p.start(1, s.unit[1]) + j * p.axes[1].dilation);
          const Index end = line < 0 ? 0 : size;
          Real* const x = m.images + std::max<Index>(line, 0) * step + group * channels;
          for (Index k = 0, first = p.start(2, s.unit[2]); k < count; ++k, first += stride) {
            if (joins && first >= 0 && first + taps <= end) {
              use(x + first * step, taps * channels, rows[k]);
              continue;
            }
            for (Index tap = 0, at = first; tap < taps; ++tap, at += dilation) {
              use(at >= 0 && at < end ? x + at * step : outside, channels,
                  rows[k] + tap * channels);
            }
          }
        }
      }
    }
  }

  static void read_inputs(const Patching& p, const Move<Real>& m) {
    for_runs(p, m, true, m.zeros,
             [](const Real* x, Index count, Real* to) { copy_vectors(x, count, to); });
  }

  // A sum would wait for the one before if it met only a part of its numbers.
  static void add_to_inputs(const Patching& p, const Move<Real>& m) {
    for_runs(p, m, p.channels % kLanes<Real> == 0, m.waste,
             [](Real* x, Index count, const Real* from) { add_row(from, count, x); });
  }

  // Calls use(numbers of the result, of the addend, and of a plane).
  template <class Use>
  static KERAS_RNN_INLINE void for_places(const Patching& p, const Move<Real>& m, Use use) {
    const Segment& s = m.segment;
    const Index first = p.output_line(s.image, s.unit[0], s.unit[1]) + s.unit[2];
    for (Index group = 0, column = m.column; group < p.groups; ++group, column += p.width) {
      const auto y = Rows<Real>{m.images, p.groups * p.width}.from(first, column);
      const auto addend = Rows<const Real>{m.addend, m.addend_stride}.from(first, column);
      const Rows<Real> rows = m.planes[group].from(s.slot);
      for (Index k = 0, count = s.count; k < count; ++k) use(y[k], addend[k], rows[k]);
    }
  }

  static void read_outputs(const Patching& p, const Move<Real>& m) {
    for_places(p, m, [count = m.columns](const Real* y, const Real*, Real* to) {
      copy_vectors(y, count, to);
    });
  }

  static void write_outputs(const Patching& p, const Move<Real>& m) {
    for_places(p, m, [count = m.columns](Real* y, const Real* addend, const Real* from) {
      for (Index k = 0; k < count; k += kLanes<Real>) {
        store(vector_at(from + k) + load(addend + k), count - k, y + k);
      }
    });
  }
};

// Each unit is a tile. The taps of an axis that is not tiled lie side by side in a row.
template <class Real, class Down, class Across>
struct Tiles {
  static constexpr Index lanes = kLanes<Real>;
  static constexpr int kPoints = Down::kPoints * Across::kPoints;
  static constexpr int kPlaces = Down::kPlaces * Across::kPlaces;

  // Calls use(the places of a tile or `outside`, its numbers in the first plane).
  template <class Pointer, class Use>
  static KERAS_RNN_INLINE void for_inputs(const Patching& p, const Move<Real>& m, Pointer outside,
                                          Use use) {
    const Segment& s = m.segment;
    const Index size = p.axes[2].size, channels = p.channels;
    Rows<Real> rows = m.planes[0].from(s.slot);
    for (Index d = 0; d < p.plain_taps[0]; ++d) {
      for (Index h = 0; h < p.plain_taps[1]; ++h, rows.data += channels) {
        Index lines[Down::kPoints];
        for (int i = 0; i < Down::kPoints; ++i) {
          lines[i] = p.input_line(s.image, p.start(0, s.unit[0]) + d * p.axes[0].dilation,
                                  p.start(1, s.unit[1]) + (h + i) * p.axes[1].dilation);
        }
        for (Index k = 0; k < s.count; ++k) {
          const Index first = p.start(2, s.unit[2] + k);
          const bool is_within = first >= 0 && first + Across::kPoints <= size;
          Pointer at[kPoints];
          for (int i = 0; i < Down::kPoints; ++i) {
            for (int j = 0; j < Across::kPoints; ++j) {
              const bool is_inside =
                  lines[i] >= 0 && (is_within || (first + j >= 0 && first + j < size));
              at[i * Across::kPoints + j] =
                  is_inside ? m.images + (lines[i] + first + j) * channels : outside;
            }
          }
          use(at, rows[k]);
        }
      }
    }
  }

  static void read_inputs(const Patching& p, const Move<Real>& m) {
    const Index channels = p.channels, plane = m.planes.plane_stride;
    for_inputs(p, m, m.zeros, [=](const Real* const* at, Real* row) {
      for (Index c = 0; c < channels; c += lanes) {
        Real* to = row + c;
        transform_tile<Real, Down::kFromInputs, Across::kFromInputs>(
            [&](int k) { return load(at[k] + c); },
            [&](int, Vec<Real> value) { store(value, lanes, to), to = hidden(to + plane); });
      }
    });
  }

  static void add_to_inputs(const Patching& p, const Move<Real>& m) {
    const Index channels = p.channels, plane = m.planes.plane_stride;
    for_inputs(p, m, m.waste, [=](Real* const* at, const Real* row) {
      for (Index c = 0; c < channels; c += lanes) {
        Vec<Real> tile[kPoints];
        transform_tile<Real, Down::kToInputs, Across::kToInputs>(
            [&, step = hidden(plane)](int k) { return load(row + c + k * step); },
            [&](int k, Vec<Real> value) { tile[k] = value; });
        if (channels - c >= lanes) {
          for (int k = 0; k < kPoints; ++k) store(load(at[k] + c) + tile[k], lanes, at[k] + c);
          continue;
        }
        for (int k = 0; k < kPoints; ++k) {
          add_row<Real, lanes / 2>(reinterpret_cast<const Real*>(tile + k), channels - c,
                                   at[k] + c);
        }
      }
    });
  }

  // Calls use(the places of a tile or `outside`, those of the addend, its row of the first plane).
  template <class Pointer, class Use>
  static KERAS_RNN_INLINE void for_outputs(const Patching& p, const Move<Real>& m, Pointer outside,
                                           Use use) {
    const Segment& s = m.segment;
    const auto y = Rows<Real>{m.images, p.width}.from(0, m.column);
    const auto addend = Rows<const Real>{m.addend, m.addend_stride}.from(0, m.column);
    Index lines[Down::kPlaces];
    for (int i = 0; i < Down::kPlaces; ++i) {
      lines[i] = p.output_line(s.image, s.unit[0], s.unit[1] * Down::kPlaces + i);
    }
    for (Index k = 0; k < s.count; ++k) {
      Pointer at[kPlaces];
      const Real* added[kPlaces];
      for (int i = 0; i < Down::kPlaces; ++i) {
        for (int j = 0; j < Across::kPlaces; ++j) {
          const Index place = (s.unit[2] + k) * Across::kPlaces + j;
          const bool is_inside = lines[i] >= 0 && place < p.axes[2].places;
          at[i * Across::kPlaces + j] = is_inside ? y[lines[i] + place] : outside;
          added[i * Across::kPlaces + j] = is_inside ? addend[lines[i] + place] : m.zeros;
        }
      }
      use(at, added, m.planes[0][s.slot + k]);
    }
  }

  static void read_outputs(const Patching& p, const Move<Real>& m) {
    const Index columns = m.columns, plane = m.planes.plane_stride;
    for_outputs(p, m, m.zeros, [=](const Real* const* at, const Real* const*, Real* row) {
      for (Index c = 0; c < columns; c += lanes) {
        Real* to = row + c;
        transform_tile<Real, Down::kFromOutputs, Across::kFromOutputs>(
            [&](int k) { return load(at[k] + c); },
            [&](int, Vec<Real> value) { vector_at(to) = value, to = hidden(to + plane); });
      }
    });
  }

  static void write_outputs(const Patching& p, const Move<Real>& m) {
    const Index columns = m.columns, plane = m.planes.plane_stride;
    for_outputs(p, m, m.waste, [=](Real* const* at, const Real* const* added, const Real* row) {
      for (Index c = 0; c < columns; c += lanes) {
        Vec<Real> tile[kPlaces];
        transform_tile<Real, Down::kToOutputs, Across::kToOutputs>(
            [&, step = hidden(plane)](int k) { return vector_at(row + c + k * step); },
            [&](int k, Vec<Real> value) { tile[k] = value + load(added[k] + c); });
        if (columns - c >= lanes) {
          for (int k = 0; k < kPlaces; ++k) store(tile[k], lanes, at[k] + c);
          continue;
        }
        for (int k = 0; k < kPlaces; ++k) {
          copy_row<Real, lanes / 2>(reinterpret_cast<const Real*>(tile + k), columns - c,
                                    at[k] + c);
        }
      }
    });
  }
};

template <class Real, class Units>
constexpr Movers<Real> kMovers = {Units::read_inputs, Units::add_to_inputs, Units::read_outputs,
                                  Units::write_outputs};

template <class Real, class Across>
Movers<Real> tile_movers(const Patching& p) {
  return p.points[1] > 1 ? kMovers<Real, Tiles<Real, Across, Across>>
                         : kMovers<Real, Tiles<Real, Winograd<1, 1>, Across>>;
}

template <class Real>
Movers<Real> movers_for([[maybe_unused]] const Patching& p) {
#ifndef KERAS_RNN_INFERENCE_ONLY  // A frozen model has no convolution of this kind.
  if (p.points[2] == 4) return tile_movers<Real, Winograd<4, 3>>(p);
  if (p.points[2] == 6 && p.axes[2].taps == 3) return tile_movers<Real, Winograd<6, 3>>(p);
  if (p.points[2] == 6) return tile_movers<Real, Winograd<6, 5>>(p);
#endif
  return kMovers<Real, Windows<Real>>;
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
