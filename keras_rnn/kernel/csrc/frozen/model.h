// A frozen model: step programs, one for each layer or so, and the values that pass between them.
//
// A value is one flat line of numbers for each row of the batch. A stage takes steps along values,
// and sees each through a window of a few frames. So only the stages know what a frame is, and a
// reshape costs nothing. runtime/file.py writes what `ModelFile` reads; docs/freeze.md has its
// layout.
#pragma once

#include <memory>
#include <string>

#include "../buffer.h"
#include "../keras_rnn.h"
#include "../program/program.h"

namespace keras_rnn {

// Step s reads the frames start + s * stride + tap * dilation of a value.
struct Window {
  enum class Anchor {
    kFirst,
    kEnd,     // `start` counts from the value's end
    kCentre,  // as "same" padding: what reaches beyond the value is shared between its ends
  };
  enum class Fit {
    kExact,  // one frame for each step, or with a stride of 0 for all of them
    kInside,
    kZeroPadded,
    kLowestPadded,
    kMirrored,  // as numpy's "reflect"
  };
  Index value, frame, taps, dilation, stride, start;
  Anchor anchor;
  Fit fit;
  Index history;  // in a stream, so many frames before the first come from earlier calls
};

struct Stage {
  // A stage takes (frames of `value` * multiplier + addend) / divisor steps.
  struct Clock {
    Index value, frame, multiplier, addend, divisor;
  };

  std::string label;
  Program program;
  std::vector<Index> arrays;  // of the program's parameters
  Clock clock;
  // A recurrent layer over a whole sequence runs on the interpreter, which skips masked steps.
  // Its windows go on with the initial states and any mask, and its results with the final states.
  // Any other stage starts from zeros, or in a stream from where its last call ended.
  bool is_layer_loop, go_backwards, zero_output_for_mask;
  std::vector<Window> windows;
  std::vector<bool> keeps_only_last;  // of each result
  bool joins_rows;  // Each row then gets the largest of all rows' numbers in the first result.

  Index number;        // among all stages of the model
  Index first_result;  // values are numbered as they are made, the inputs first

  // A slice of fixed size, as x[:, :k] or x[:, -k:], gives fewer steps of a short sequence. Its
  // flag is one that only a layer's loop has another use for.
  bool is_slice() const { return !is_layer_loop && zero_output_for_mask && windows.size() == 1; }

  Index result_width(std::size_t i) const {
    const std::size_t outputs = program.outputs.size();
    return i < outputs ? program.outputs[i].width : program.states[i - outputs].width;
  }
};

// In place of a vocabulary's size: the stages are proved right for every integer of the type.
constexpr Index kAnyInteger = 1 << 24;

struct Port {
  std::string name;
  keras_rnn_type type;
  bool has_time;
  std::vector<std::int64_t> shape;  // of a frame
  Index size;
  Index place;  // an output's value, or a state's stage
  // For an input of tokens, the size of the vocabulary, and otherwise 0. For a state, its number
  // among the stage's own states, which the histories of its windows follow.
  Index detail;
};

struct Pipeline {
  Index period;  // a stream takes a multiple of so many frames
  std::vector<Port> inputs, outputs, states;
  std::vector<Stage> stages;
  Index value_count;
  Index delay;          // a stream's outputs lag by so many input frames
  std::string refusal;  // If there is one, the pipeline only describes the ports.
};

// Throws std::invalid_argument unless all that the stages name exists, and fits the memory limit.
class ModelFile {
 public:
  static constexpr std::size_t kHeaderBytes = 24;
  // Checks what can be checked before the rest is read, from up to kHeaderBytes.
  static void check_header(const void* header, std::size_t file_bytes);

  // `content` must outlive it.
  ModelFile(const Buffer& content, std::size_t bytes);

  int number_bytes;
  std::string description, stream_refusal;
  std::vector<const void*> arrays;
  // The first is the model for whole sequences, and any others are its parts.
  std::vector<Pipeline> wholes;
  Pipeline stream;
  // In numbers: for the packed weights, for a row of a stream, and for each frame of a row.
  Index memory_limit;
};

// A window as one call sees it.
template <class Real>
struct Frames {
  const Real* data;  // (rows, length, frame)
  Index length, start;
  Real* history;  // (rows, history, frame), as a ring
  Index oldest;
};

// The memory of one call of a stage.
template <class Real>
struct StageRun {
  Index rows, steps;
  Index chunk_entries;
  Real *chunk_lines, *step_lines;
  std::vector<Frames<Real>> windows;
  std::vector<Real*> results;
  bool reversed;  // as the last call left it
};

// A model's weights, packed for one instruction set, and the code of that set.
template <class Real>
class Engine {
 public:
  virtual ~Engine() = default;
  // Returns false if an index was out of range. It allocates only for a layer's loop.
  virtual bool run(const Stage&, StageRun<Real>&) const = 0;
};

template <class Real>
using EngineMaker = std::unique_ptr<Engine<Real>> (*)(const ModelFile&);

// Null if the instruction set is not available.
template <class Real>
EngineMaker<Real> find_engine(std::string_view instruction_set);

// What a build of target.cc holds.
#define KERAS_RNN_DECLARE_TARGET(name)                         \
  namespace name {                                             \
  template <class Real>                                        \
  const Kernel<Real>* find_cell(std::string_view);             \
  template <class Real>                                        \
  bool interpret(const Program&, const Pass<Real>&);           \
  template <class Real>                                        \
  std::unique_ptr<Engine<Real>> make_engine(const ModelFile&); \
  }

}  // namespace keras_rnn
