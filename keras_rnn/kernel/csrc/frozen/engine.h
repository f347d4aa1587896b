// Runs the stages of a frozen model, on the calling thread.
#pragma once

#include "../program/interpreter.h"
#include "model.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
KERAS_RNN_INLINE void load_window(const Window& window, const Frames<Real>& frames, Index row,
                                  Index step, Real* to) {
  const Index frame = window.frame, history = window.history;
  const Real* sequence = frames.data + row * frames.length * frame;
  Index position = frames.start + step * window.stride;
  if (window.dilation == 1 && position >= 0 && position + window.taps <= frames.length) {
    return copy_row(sequence + position * frame, window.taps * frame, to);
  }
  if (window.dilation == 1 && history > 0 && position < 0 && position >= -history &&
      position + window.taps <= frames.length) {
    // Audio has hundreds of taps of one number, which are copied in up to three runs.
    const Real* const ring = frames.history + row * history * frame;
    const Index first = frames.oldest + position + (frames.oldest + position < 0 ? history : 0);
    const Index old = std::min(-position, window.taps), unwrapped = std::min(old, history - first);
    to = std::copy_n(ring + first * frame, unwrapped * frame, to);
    to = std::copy_n(ring, (old - unwrapped) * frame, to);
    std::copy_n(sequence, (window.taps - old) * frame, to);
    return;
  }
  for (Index tap = 0; tap < window.taps; ++tap, position += window.dilation, to += frame) {
    if (window.fit == Window::Fit::kMirrored) {
      const Index inside = std::min(std::abs(position), 2 * (frames.length - 1) - position);
      copy_row(sequence + inside * frame, frame, to);
    } else if (position >= frames.length || position < -history) {
      const bool is_lowest = window.fit == Window::Fit::kLowestPadded;
      std::fill_n(to, frame, is_lowest ? -std::numeric_limits<Real>::infinity() : 0);
    } else if (position >= 0) {
      copy_row(sequence + position * frame, frame, to);
    } else {
      const Index in_ring = frames.oldest + position + (frames.oldest + position < 0 ? history : 0);
      copy_row(frames.history + (row * history + in_ring) * frame, frame, to);
    }
  }
}

// Takes a group of rows through a chunk of steps at a time, as the interpreter does, but with no
// mask, no threads and no memory of its own.
template <class Real>
class StageRunner {
 public:
  StageRunner(const Stage& stage, const BoundParameters<Real>& parameters, StageRun<Real>& run)
      : stage_(stage), run_(run), processor_{stage.program, parameters, nullptr, run.reversed} {}

  bool run() {
    const Index entries = run_.chunk_entries;
    if (run_.rows * run_.steps == 1) {
      run_one();
    } else if (run_.rows * run_.steps <= entries) {
      run_chunk(0, run_.rows, 0, run_.steps);
    } else {
      const bool has_states = !stage_.program.states.empty();
      const Index group = std::clamp<Index>(entries / (has_states ? 1 : run_.steps), 1, run_.rows);
      for (Index row = 0; row < run_.rows; row += group) {
        const Index rows = std::min(group, run_.rows - row), most = entries / rows;
        for (Index step = 0; step < run_.steps; step += most) {
          run_chunk(row, rows, step, std::min(most, run_.steps - step));
        }
      }
    }
    run_.reversed = processor_.reversed;
    return processor_.indices_fit;
  }

 private:
  // For a small model, going through the loops below would take as long as the arithmetic.
  void run_one() {
    const Frame<Real> f{{{processor_.parameters.shared.data, 0},
                         {},
                         {run_.chunk_lines, 0},
                         {run_.step_lines, 0},
                         {}},
                        1};
    for (const auto& phase : stage_.program.phases) {
      for (const Instruction& i : phase) {
        if (i.opcode == Opcode::kLoad) {
          load_window(stage_.windows[i.sizes[0]], run_.windows[i.sizes[0]], 0, 0, f[i.to].data);
        } else if (i.opcode == Opcode::kStore) {
          copy_row(f[i.from[0]].data, i.width, run_.results[i.sizes[0]]);
        } else {
          processor_.execute(i, f);
        }
      }
    }
    processor_.reversed ^= true;
  }

  __attribute__((noinline)) void run_chunk(Index row, Index rows, Index first, Index steps) {
    const bool has_loop = !stage_.program.phases[kInLoop].empty();
    run_phase(kBeforeLoop, row, rows, first, steps, 0);
    for (Index i = 0; has_loop && i < steps; ++i) {
      run_phase(kInLoop, row, rows, first + i, 1, i * rows);
      processor_.reversed ^= true;
    }
    processor_.reversed ^= !has_loop;
    if (!stage_.program.phases[kAfterLoop].empty()) {
      run_phase(kAfterLoop, row, rows, first, steps, 0);
    }
  }

  void run_phase(Phase phase, Index first_row, Index rows, Index first, Index steps, Index entry) {
    const Program& program = stage_.program;
    const Frame<Real> f{{{processor_.parameters.shared.data, 0},
                         {},
                         Rows<Real>{run_.chunk_lines, program.stride(kChunk)}.from(entry),
                         Rows<Real>{run_.step_lines, program.stride(kStep)}.from(first_row),
                         {}},
                        rows * steps};
    const auto for_entries = [&](const Operand& operand, auto use) {
      Rows<Real> lines = f[operand];
      for (Index step = first; step < first + steps; ++step, lines = lines.from(rows)) {
        for (Index k = 0; k < rows; ++k) use(first_row + k, step, lines[k]);
      }
    };
    for (const Instruction& i : program.phases[phase]) {
      const Index number = i.sizes[0];
      if (i.opcode == Opcode::kLoad) {
        for_entries(i.to, [&](Index row, Index step, Real* line) {
          load_window(stage_.windows[number], run_.windows[number], row, step, line);
        });
      } else if (i.opcode == Opcode::kStore) {
        const bool only_last = stage_.keeps_only_last[number];
        for_entries(i.from[0], [&](Index row, Index step, const Real* line) {
          const Index place = only_last ? row : row * run_.steps + step;
          copy_row(line, i.width, run_.results[number] + place * i.width);
        });
      } else {
        processor_.execute(i, f);
      }
    }
  }

  const Stage& stage_;
  StageRun<Real>& run_;
  Processor<Real> processor_;
};

template <class Real>
bool run_layer_loop(const Stage& stage, const BoundParameters<Real>& parameters,
                    const StageRun<Real>& run) {
  const Program& program = stage.program;
  Pass<Real> pass;
  pass.options.go_backwards = stage.go_backwards;
  pass.options.zero_output_for_mask = stage.zero_output_for_mask;
  pass.only_last_output = stage.keeps_only_last[0];
  pass.batch = run.rows, pass.steps = run.steps;
  auto window = run.windows.begin();
  for (std::size_t i = 0; i < program.inputs.size(); ++i) pass.inputs.push_back(window++->data);
  for (std::size_t i = 0; i < program.states.size(); ++i) {
    pass.initial_states.push_back(window++->data);
  }
  std::vector<unsigned char> mask(window == run.windows.end() ? 0 : run.rows * run.steps);
  for (std::size_t i = 0; i < mask.size(); ++i) mask[i] = window->data[i] != 0;
  pass.mask = mask.empty() ? nullptr : mask.data();
  const auto final_states = run.results.begin() + program.outputs.size();
  pass.outputs.assign(run.results.begin(), final_states);
  pass.final_states.assign(final_states, run.results.end());
  return interpret_bound(program, pass, schedule_of(program, pass), parameters);
}

template <class Real>
class PackedModel final : public Engine<Real> {
 public:
  explicit PackedModel(const ModelFile& file) {
    for (const Pipeline& pipeline : file.wholes) pack(file, pipeline);
    pack(file, file.stream);
  }

  bool run(const Stage& stage, StageRun<Real>& run) const override {
    const BoundParameters<Real>& parameters = *parameters_[stage.number];
    if (stage.is_layer_loop) return run_layer_loop(stage, parameters, run);
    return StageRunner<Real>(stage, parameters, run).run();
  }

 private:
  void pack(const ModelFile& file, const Pipeline& pipeline) {
    for (const Stage& stage : pipeline.stages) {
      std::vector<const Real*> arrays;
      for (Index i : stage.arrays) arrays.push_back(static_cast<const Real*>(file.arrays[i]));
      parameters_.resize(std::max<std::size_t>(parameters_.size(), stage.number + 1));
      parameters_[stage.number] =
          std::make_unique<BoundParameters<Real>>(stage.program, arrays, matrices_);
    }
  }

  PackedMatrices<Real> matrices_{1, true};
  std::vector<std::unique_ptr<BoundParameters<Real>>> parameters_;
};

template <class Real>
std::unique_ptr<Engine<Real>> make_engine(const ModelFile& file) {
  return std::make_unique<PackedModel<Real>>(file);
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
