// The sizes and the memory of a pipeline's values, for inputs of a given length, and its states.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "model.h"

namespace keras_rnn {

// Products of this and any size from a file do not overflow, and so many doubles have addresses.
constexpr int kMaxValueBits = sizeof(void*) == 8 ? 36 : 27;
constexpr Index kMaxValueSize = Index{1} << kMaxValueBits;

// All that a pipeline keeps from one call to the next.
template <class Real>
class Carried {
 public:
  Carried(Index numbers, std::size_t histories)
      : oldest(histories), count_(numbers), memory_(numbers * sizeof(Real)) {
    clear();
  }

  void clear() { std::fill_n(numbers(), count_, Real{0}); }
  Real* numbers() const { return memory_.as<Real>(); }

  std::vector<Index> oldest;  // of each history, which is a ring

 private:
  const Index count_;
  const Buffer memory_;
};

template <class Real>
class Workspace {
 public:
  Workspace(const ModelFile& file, const Pipeline& pipeline)
      : sizes(pipeline.value_count),
        memory_limit_(file.memory_limit),
        pipeline_(pipeline),
        values_(pipeline.value_count),
        runs_(pipeline.stages.size()) {
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      const Stage& stage = pipeline.stages[i];
      runs_[i].windows.resize(stage.windows.size());
      runs_[i].results.resize(stage.keeps_only_last.size());
      state_size_ += stage.program.stride(kStep);
      for (std::size_t k = 0; k < stage.windows.size(); ++k) {
        const Index size = stage.windows[k].history * stage.windows[k].frame;
        if (size) histories_.push_back({&runs_[i].windows[k], size});
        state_size_ += size;
      }
      longest_chunk_line_ = std::max(longest_chunk_line_, stage.program.stride(kChunk));
    }
  }
  Workspace(const Workspace&) = delete;

  // Of each value, in numbers for one row. The caller sets those of the inputs, and then measures.
  std::vector<Index> sizes;

  // Returns the numbers that one row needs. It allocates nothing, unless it throws.
  Index measure() {
    Index frames = 1, total = 0, moved = 0;
    const auto count = [&](Index& sum, Index numbers) {
      if ((sum += numbers) > kMaxValueSize) throw std::bad_alloc();
    };
    for (std::size_t i = 0; i < pipeline_.inputs.size(); ++i) {
      frames = std::max(frames, sizes[i] / pipeline_.inputs[i].size);
      count(total, sizes[i]);
    }
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      const Stage& stage = pipeline_.stages[i];
      const auto [value, frame, multiplier, addend, divisor] = stage.clock;
      const Index steps = (sizes[value] / frame * multiplier + addend - missing(stage)) / divisor;
      if (steps < 1) refuse(stage, "gets too few steps. Pass a longer sequence");
      count(moved, runs_[i].steps = steps);
      for (std::size_t k = 0; k < stage.windows.size(); ++k) {
        place_window(stage, stage.windows[k], steps, runs_[i].windows[k]);
      }
      for (std::size_t k = 0; k < stage.keeps_only_last.size(); ++k) {
        sizes[stage.first_result + k] =
            stage.result_width(k) * (stage.keeps_only_last[k] ? 1 : steps);
        count(total, sizes[stage.first_result + k]);
      }
    }
    if ((total + moved) / frames > memory_limit_) {
      throw std::invalid_argument(
          "The model asks for more memory for each frame than a file of its size may.");
    }
    return total + state_size_ + longest_chunk_line_;
  }

  // For so many rows of the sizes that were last measured, or of smaller ones.
  void allocate(Index rows) {
    constexpr Index kChunkEntries = 96, kChunkBytes = 512 << 10;
    Index numbers = 0, most_steps = 1;
    for (Index size : sizes) numbers += size;
    for (const auto& run : runs_) most_steps = std::max(most_steps, run.steps);
    if (rows > kMaxValueSize / (numbers + state_size_ + longest_chunk_line_))
      throw std::bad_alloc();
    value_room_ = rows * numbers;
    const Index line_bytes = (longest_chunk_line_ + 1) * sizeof(Real);
    const Index entries =
        std::clamp<Index>(kChunkBytes / line_bytes, 1, std::min(kChunkEntries, rows * most_steps));
    const Index chunk_room = entries * longest_chunk_line_;
    memory_.emplace((chunk_room + value_room_) * sizeof(Real));
    std::fill_n(memory_->as<Real>(), chunk_room, Real{0});
    for (auto& run : runs_) run.chunk_entries = entries, run.chunk_lines = memory_->as<Real>();
    values_[0] = memory_->as<Real>() + chunk_room;
    most_rows_ = rows;
  }

  // For the rows that were allocated.
  Carried<Real> make_states() const { return {most_rows_ * state_size_, histories_.size()}; }

  // It must precede `run` and `for_state`, unless these states were the last that it was given.
  void attach(Carried<Real>& states) {
    Real* next = states.numbers();
    // The lines come first, since they must be aligned.
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      runs_[i].step_lines = next;
      next += most_rows_ * pipeline_.stages[i].program.stride(kStep);
    }
    for (std::size_t i = 0; i < histories_.size(); ++i) {
      histories_[i].frames->history = next;
      histories_[i].frames->oldest = states.oldest[i];
      next += most_rows_ * histories_[i].size;
    }
  }

  void detach(Carried<Real>& states) const {
    for (std::size_t i = 0; i < histories_.size(); ++i) {
      states.oldest[i] = histories_[i].frames->oldest;
    }
  }

  // Gives each value its place, for the sizes that were last measured.
  void arrange(Index rows) {
    Index used = 0;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      values_[i] = values_[0] + used;
      if ((used += rows * sizes[i]) > value_room_) throw std::bad_alloc();
    }
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      const Stage& stage = pipeline_.stages[i];
      runs_[i].rows = rows;
      for (std::size_t k = 0; k < stage.windows.size(); ++k) {
        runs_[i].windows[k].data = values_[stage.windows[k].value];
      }
      std::copy_n(&values_[stage.first_result], runs_[i].results.size(), runs_[i].results.begin());
    }
  }

  Real* value(Index number) const { return values_[number]; }

  void run(const Engine<Real>& engine) {
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      const Stage& stage = pipeline_.stages[i];
      if (!engine.run(stage, runs_[i])) {
        refuse(stage,
               "looks up an index that is out of range, or meets an integer that it cannot compute "
               "with exactly: a divisor of 0, an overflow, or one beyond 2^52. Check the tokens "
               "that reach it, or subtract an offset before the model");
      }
      if (stage.joins_rows) join_rows(runs_[i], sizes[stage.first_result]);
      for (std::size_t k = 0; k < stage.windows.size(); ++k) {
        if (stage.windows[k].history)
          remember(stage.windows[k], runs_[i].windows[k], runs_[i].rows);
      }
    }
  }

  // Calls use(numbers, their count, their place in the state as a (rows, size) array).
  template <class Use>
  void for_state(const Port& state, Index rows, Use use) const {
    const Stage& stage = pipeline_.stages[state.place];
    const StageRun<Real>& run = runs_[state.place];
    const Index window = state.detail - static_cast<Index>(stage.program.states.size());
    for (Index row = 0; row < rows; ++row) {
      const Index first = row * state.size;
      if (window < 0) {
        Real* line = run.step_lines + row * stage.program.stride(kStep);
        use(line + stage.program.states[state.detail].place, state.size, first);
        continue;
      }
      const Index newer = run.windows[window].oldest * stage.windows[window].frame;
      use(run.windows[window].history + first + newer, state.size - newer, first);
      use(run.windows[window].history + first, newer, first + state.size - newer);
    }
  }

  // In multiply-adds, for one row of the sizes that were last measured.
  double work() const {
    double total = 0;
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      total += static_cast<double>(runs_[i].steps) * pipeline_.stages[i].program.work;
    }
    return total;
  }

 private:
  [[noreturn]] static void refuse(const Stage& stage, const std::string& cause) {
    throw std::invalid_argument("Layer " + stage.label + " " + cause + ".");
  }

  // How many of the frames that a slice asks for lie outside its sequence.
  Index missing(const Stage& stage) const {
    if (!stage.is_slice()) return 0;
    const Window& window = stage.windows[0];
    const Index length = sizes[window.value] / window.frame;
    const Index end = window.start + stage.clock.addend - stage.clock.divisor + 1;
    return std::max<Index>((window.anchor == Window::Anchor::kEnd ? -window.start : end) - length,
                           0);
  }

  void place_window(const Stage& stage, const Window& window, Index steps,
                    Frames<Real>& frames) const {
    const Index size = sizes[window.value], length = frames.length = size / window.frame;
    if (window.fit == Window::Fit::kExact && window.stride == 0 && size != window.frame) {
      refuse(stage, "needs " + std::to_string(window.frame) + " numbers in each row, and gets " +
                        std::to_string(size) +
                        ". Pass sequences of the length that the model's Input has");
    }
    if (size % window.frame) {
      refuse(stage,
             "gets no whole number of frames. Pass a length that the model's Reshape divides");
    }
    if (window.fit == Window::Fit::kExact && window.stride == 1 && length != steps) {
      refuse(stage, "gets sequences of " + std::to_string(steps) + " and of " +
                        std::to_string(length) + " steps. Pass lengths that agree there");
    }
    const Index travel = (steps - 1) * window.stride,
                span = (window.taps - 1) * window.dilation + 1;
    frames.start = window.start;
    if (window.anchor == Window::Anchor::kEnd) frames.start += length + missing(stage);
    if (window.anchor == Window::Anchor::kCentre) {
      frames.start -= std::max<Index>(travel + span - length, 0) / 2;
    }
    // A mirror shows all frames but the one at its end.
    const Index margin = window.fit == Window::Fit::kMirrored ? length - 1 : 0;
    const bool is_inside = frames.start + std::min<Index>(travel, 0) >= -margin &&
                           frames.start + std::max<Index>(travel, 0) + span <= length + margin;
    if ((window.fit == Window::Fit::kInside || window.fit == Window::Fit::kMirrored) &&
        !is_inside) {
      refuse(stage, "gets too few steps. Pass a longer sequence");
    }
  }

  static void join_rows(const StageRun<Real>& run, Index size) {
    Real* const first = run.results[0];
    for (Index i = size; i < run.rows * size; ++i) {
      // A NaN wins, as it does in the frameworks.
      if (first[i] > first[i % size] || first[i] != first[i]) first[i % size] = first[i];
    }
    for (Index row = 1; row < run.rows; ++row) std::copy_n(first, size, first + row * size);
  }

  static void remember(const Window& window, Frames<Real>& frames, Index rows) {
    const Index frame = window.frame, history = window.history;
    for (Index at = std::max<Index>(frames.length - history, 0); at < frames.length;) {
      const Index count = std::min(frames.length - at, history - frames.oldest);
      for (Index row = 0; row < rows; ++row) {
        std::copy_n(frames.data + (row * frames.length + at) * frame, count * frame,
                    frames.history + (row * history + frames.oldest) * frame);
      }
      at += count;
      if ((frames.oldest += count) == history) frames.oldest = 0;
    }
  }

  struct History {
    Frames<Real>* frames;
    Index size;  // for one row
  };

  const Index memory_limit_;
  const Pipeline& pipeline_;
  std::vector<Real*> values_;
  std::vector<StageRun<Real>> runs_;
  std::vector<History> histories_;
  Index state_size_ = 0, longest_chunk_line_ = 0;  // for one row
  Index value_room_ = 0, most_rows_ = 0;
  std::optional<Buffer> memory_;
};

// Returns the numbers that one row of a stream needs for so many frames.
template <class Real>
Index measure_frames(const ModelFile& file, Workspace<Real>& space, Index frames) {
  for (std::size_t i = 0; i < file.stream.inputs.size(); ++i) {
    const Port& port = file.stream.inputs[i];
    space.sizes[i] = port.size * (port.has_time ? frames : 1);
  }
  const Index numbers = space.measure();
  if (numbers / file.memory_limit > frames / file.stream.period) {
    throw std::invalid_argument("A stream asks for more memory than a file of its size may.");
  }
  return numbers;
}

}  // namespace keras_rnn
