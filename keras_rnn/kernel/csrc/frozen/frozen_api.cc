// The C API of frozen models and their streams.
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <variant>

#include "../platform.h"
#include "../threads.h"
#include "buffers.h"
#include "scratch.h"

namespace keras_rnn {
namespace {

using Buffers = const keras_rnn_buffer*;

// What depends on the type of a model's numbers.
template <class Real>
struct Typed {
  std::unique_ptr<Engine<Real>> engine;
  std::vector<std::shared_ptr<Scratch<Real>>> scratch;  // for streams of 1, 2, ... rows
};

// What a model's handle, its parts and its streams share.
struct Loaded {
  template <class Fill>
  Loaded(std::size_t bytes, Fill fill, const char* instruction_set)
      : content(bytes), file((fill(content.as<void>()), content), bytes) {
    for (const Pipeline& pipeline : file.wholes) {
      keras_rnn_model_info& info = infos.emplace_back();
      info.content = content.as<void>(), info.content_bytes = bytes;
      info.description = file.description.c_str();
      info.inputs = describe(pipeline.inputs), info.outputs = describe(pipeline.outputs);
      info.refusal = pipeline.refusal.empty() ? nullptr : pipeline.refusal.c_str();
      info.stream_refusal = "A part of a model has no streams.";
    }
    infos[0].part_count = infos.size() - 1;
    const bool streams = file.stream_refusal.empty();
    infos[0].stream_refusal = streams ? nullptr : file.stream_refusal.c_str();
    if (streams) describe_stream(infos[0]);

    const std::string set(instruction_set ? instruction_set : instruction_sets().front());
    with_number_type(file.number_bytes, [&](auto number) {
      using Real = decltype(number);
      const auto make = find_engine<Real>(set);
      if (!make) reject_instruction_set(set);
      Typed<Real>& made = typed.emplace<Typed<Real>>();
      made.engine = make(file);
      constexpr Index kMostSharingRows = 8;
      for (Index rows = 1; streams && rows <= kMostSharingRows; ++rows) {
        made.scratch.push_back(std::make_shared<Scratch<Real>>(file, rows));
      }
    });
  }

  void describe_stream(keras_rnn_model_info& info) {
    info.stream_period = file.stream.period;
    info.stream_delay = file.stream.delay;
    info.stream_inputs = describe(file.stream.inputs);
    info.stream_states = describe(file.stream.states);
    info.stream_outputs = describe(file.stream.outputs);
    Workspace<float> space(file, file.stream);
    measure_frames(file, space, file.stream.period);
    info.stream_work = space.work() / file.stream.period;
    for (std::size_t i = 0; i < file.stream.outputs.size(); ++i) {
      const Port& port = file.stream.outputs[i];
      ports_.back()[i].frames_per_period = space.sizes[port.place] / port.size;
    }
  }

  keras_rnn_ports describe(const std::vector<Port>& ports) {
    std::vector<keras_rnn_port>& described = ports_.emplace_back();
    for (const Port& port : ports) {
      described.push_back({port.name.c_str(), port.type, port.has_time,
                           static_cast<Index>(port.shape.size()), port.shape.data(), port.size, 0});
    }
    return {described.data(), static_cast<Index>(described.size())};
  }

  const Buffer content;
  const ModelFile file;
  std::variant<Typed<float>, Typed<double>> typed;
  std::vector<keras_rnn_model_info> infos;  // of each of the file's `wholes`
  std::vector<std::vector<keras_rnn_port>> ports_;
};

void check_output(const Port& port, Index size, Index frames) {
  if (size == port.size * frames) return;
  throw std::invalid_argument("Output '" + port.name +
                              "' does not get its shape from a sequence of this length. Pass one "
                              "of the length that the model's Input has.");
}

// Returns the numbers that one row needs.
template <class Real>
Index measure_whole(const Pipeline& pipeline, Workspace<Real>& space, const std::int64_t* steps) {
  if (!pipeline.refusal.empty()) throw std::invalid_argument(pipeline.refusal);
  for (std::size_t i = 0; i < pipeline.inputs.size(); ++i) {
    const Port& port = pipeline.inputs[i];
    if (port.has_time && (steps[i] < 1 || steps[i] > kMaxValueSize)) {
      throw std::invalid_argument("'" + port.name + "' needs at least one step, and at most 2^" +
                                  std::to_string(kMaxValueBits) + ".");
    }
    space.sizes[i] = port.size * (port.has_time ? steps[i] : 1);
  }
  const Index numbers = space.measure();
  for (const Port& port : pipeline.outputs) {
    const Index size = space.sizes[port.place];
    check_output(port, size, port.has_time ? size / port.size : 1);
  }
  return numbers;
}

// A slice of the batch at a time, so that the values between the stages need little memory.
template <class Real>
void run_whole(const ModelFile& file, const Pipeline& pipeline, const Engine<Real>& engine,
               Index batch, const std::int64_t* steps, Buffers inputs, Buffers outputs) {
  constexpr Index kSliceBytes = 32 << 20, kSliceRows = 48;
  Workspace<Real> space(file, pipeline);
  const Index row_bytes = measure_whole(pipeline, space, steps) * sizeof(Real);
  const std::vector<Index>& sizes = space.sizes;
  for (std::size_t i = 0; i < pipeline.inputs.size(); ++i) {
    check_buffer(pipeline.inputs[i], inputs[i], batch, sizes[i]);
    check_integers<Real>(pipeline.inputs[i], inputs[i]);
  }
  for (std::size_t i = 0; i < pipeline.outputs.size(); ++i) {
    check_buffer(pipeline.outputs[i], outputs[i], batch, sizes[pipeline.outputs[i].place]);
  }
  if (batch == 0) return;
  Index slice = std::clamp<Index>(kSliceBytes / row_bytes, 1, std::min(kSliceRows, batch));
  for (const Stage& stage : pipeline.stages) slice = stage.joins_rows ? batch : slice;
  space.allocate(slice);
  Carried<Real> states = space.make_states();
  space.attach(states);
  const ThreadScope scope(1);
  for (Index first = 0; first < batch; first += slice) {
    const Index rows = std::min(slice, batch - first);
    space.arrange(rows);
    states.clear();
    for (std::size_t i = 0; i < pipeline.inputs.size(); ++i) {
      read_buffer(pipeline.inputs[i], inputs[i], first * sizes[i], rows * sizes[i], space.value(i));
    }
    space.run(engine);
    for (std::size_t i = 0; i < pipeline.outputs.size(); ++i) {
      const Index value = pipeline.outputs[i].place;
      write_buffer(space.value(value), rows * sizes[value], outputs[i], first * sizes[value]);
    }
  }
}

// All its memory is taken when it is made. A long call goes through it block by block.
template <class Real>
class Stream {
 public:
  using Claim = typename Scratch<Real>::Claim;
  using Slot = typename Scratch<Real>::Slot;

  Stream(std::shared_ptr<const Loaded> model, const Typed<Real>& typed, Index batch)
      : model_(std::move(model)),
        pipeline_(model_->file.stream),
        engine_(*typed.engine),
        batch_(batch),
        scratch_(batch <= static_cast<Index>(typed.scratch.size())
                     ? typed.scratch[batch - 1]
                     : std::make_shared<Scratch<Real>>(model_->file, batch)),
        states_(scratch_->add_stream()) {}

  ~Stream() { scratch_->remove_stream(); }

  void run(Index frames, Buffers inputs, Index input_count, Buffers outputs, Index output_count) {
    check_count("inputs for a stream", input_count, pipeline_.inputs);
    check_count("outputs from a stream", output_count, pipeline_.outputs);
    if (frames < 1 || frames > kMaxValueSize || periods(frames) * pipeline_.period != frames) {
      throw std::invalid_argument("This stream takes a positive multiple of " +
                                  std::to_string(pipeline_.period) +
                                  " frames at once. Received: " + std::to_string(frames));
    }
    for (Index i = 0; i < input_count; ++i) {
      check_buffer(pipeline_.inputs[i], inputs[i], batch_, input_size(i, frames));
      check_integers<Real>(pipeline_.inputs[i], inputs[i]);
    }
    for (Index i = 0; i < output_count; ++i) {
      check_buffer(pipeline_.outputs[i], outputs[i], batch_, output_size(i, frames));
    }
    const FlushDenormals flushing;
    const Claim claim(*scratch_, last_slot_, states_);
    Workspace<Real>& space = claim.slot.space;
    for (Index done = 0; done < frames; done += claim.slot.fitted) {
      fit(claim.slot, std::min(scratch_->block, frames - done));
      for (Index i = 0; i < input_count; ++i) {
        const Index size = space.sizes[i], stride = input_size(i, frames);
        const Index first = pipeline_.inputs[i].has_time ? input_size(i, done) : 0;
        for (Index row = 0; row < batch_; ++row) {
          read_buffer(pipeline_.inputs[i], inputs[i], row * stride + first, size,
                      space.value(i) + row * size);
        }
      }
      space.run(engine_);
      for (Index i = 0; i < output_count; ++i) {
        const Port& port = pipeline_.outputs[i];
        const Index size = space.sizes[port.place], stride = output_size(i, frames);
        const Index first = port.has_time ? output_size(i, done) : 0;
        for (Index row = 0; row < batch_; ++row) {
          write_buffer(space.value(port.place) + row * size, size, outputs[i],
                       row * stride + first);
        }
      }
    }
  }

  void reset() { states_.clear(); }

  void get_state(Index number, const keras_rnn_buffer& to) {
    const Claim claim(*scratch_, last_slot_, states_);
    claim.slot.space.for_state(
        checked_state(number, to), batch_,
        [&](Real* part, Index count, Index first) { write_buffer(part, count, to, first); });
  }

  void set_state(Index number, const keras_rnn_buffer& from) {
    const Port& state = checked_state(number, from);
    const Claim claim(*scratch_, last_slot_, states_);
    claim.slot.space.for_state(state, batch_, [&](Real* part, Index count, Index first) {
      read_buffer(state, from, first, count, part);
    });
  }

 private:
  // A division takes as long as a small layer.
  Index periods(Index frames) const {
    return pipeline_.period == 1 ? frames : frames / pipeline_.period;
  }

  Index input_size(Index number, Index frames) const {
    return pipeline_.inputs[number].size * (pipeline_.inputs[number].has_time ? frames : 1);
  }

  Index output_size(Index number, Index frames) const {
    const keras_rnn_port& port = model_->infos[0].stream_outputs.items[number];
    Index size = port.size;
    if (port.has_time &&
        __builtin_mul_overflow(size * port.frames_per_period, periods(frames), &size)) {
      throw std::bad_alloc();
    }
    return size;
  }

  void fit(Slot& slot, Index frames) const {
    if (frames == slot.fitted) return;
    slot.fitted = 0;
    measure_frames(model_->file, slot.space, frames);
    for (std::size_t i = 0; i < pipeline_.outputs.size(); ++i) {
      const Port& port = pipeline_.outputs[i];
      check_output(port, slot.space.sizes[port.place], output_size(i, frames) / port.size);
    }
    slot.space.arrange(batch_);
    slot.fitted = frames;
  }

  const Port& checked_state(Index number, const keras_rnn_buffer& buffer) const {
    if (number < 0 || number >= static_cast<Index>(pipeline_.states.size())) {
      throw std::invalid_argument("The stream has no state " + std::to_string(number) + ".");
    }
    check_buffer(pipeline_.states[number], buffer, batch_, pipeline_.states[number].size);
    return pipeline_.states[number];
  }

  const std::shared_ptr<const Loaded> model_;
  const Pipeline& pipeline_;
  const Engine<Real>& engine_;
  const Index batch_;
  const std::shared_ptr<Scratch<Real>> scratch_;
  Carried<Real> states_;
  Slot* last_slot_ = nullptr;
};

template <class Real>
auto make_stream(std::shared_ptr<const Loaded> model, const Typed<Real>& typed, Index batch) {
  return std::make_unique<Stream<Real>>(std::move(model), typed, batch);
}

// Refuses any other file before it reads much of it.
std::shared_ptr<const Loaded> load_file(const char* path, const char* instruction_set) {
  const auto require = [&](bool has_worked) {
    if (!has_worked) throw std::system_error(errno ? errno : EIO, std::generic_category(), path);
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(platform::open_to_read(path), std::fclose);
  const std::int64_t size = file ? platform::file_bytes(file.get()) : -1;
  require(size >= 0);
  if (size > PTRDIFF_MAX) throw std::bad_alloc();
  const auto read_start = [&](void* to, std::size_t bytes) {
    std::rewind(file.get());
    errno = 0;
    require(std::fread(to, 1, bytes, file.get()) == bytes);
  };
  const std::size_t bytes = size;
  char header[ModelFile::kHeaderBytes];
  read_start(header, std::min(bytes, sizeof header));
  ModelFile::check_header(header, bytes);
  return std::make_shared<Loaded>(bytes, [&](void* to) { read_start(to, bytes); }, instruction_set);
}

}  // namespace
}  // namespace keras_rnn

using keras_rnn::guarded;
using keras_rnn::Index;

struct keras_rnn_model {
  const keras_rnn::Pipeline& pipeline() const { return loaded->file.wholes[number]; }
  const keras_rnn_model_info& info() const { return loaded->infos[number]; }

  std::shared_ptr<const keras_rnn::Loaded> loaded;
  Index number = 0;  // among the file's `wholes`
};

struct keras_rnn_stream {
  template <class Real>
  using Pointer = std::unique_ptr<keras_rnn::Stream<Real>>;

  template <class Use>
  void with(Use use) const {
    std::visit([&](const auto& pointer) { use(*pointer); }, stream);
  }

  std::variant<Pointer<float>, Pointer<double>> stream;
};

keras_rnn_status keras_rnn_model_open(const char* path, const char* instruction_set,
                                      keras_rnn_model** model) {
  return guarded({path, model}, [&] {
    *model = new keras_rnn_model{keras_rnn::load_file(path, instruction_set)};
  });
}

keras_rnn_status keras_rnn_model_read(const void* content, size_t bytes,
                                      const char* instruction_set, keras_rnn_model** model) {
  return guarded({content, model}, [&] {
    keras_rnn::ModelFile::check_header(content, bytes);
    const auto fill = [&](void* to) { std::memcpy(to, content, bytes); };
    *model = new keras_rnn_model{std::make_shared<keras_rnn::Loaded>(bytes, fill, instruction_set)};
  });
}

void keras_rnn_model_close(keras_rnn_model* model) { delete model; }

const keras_rnn_model_info* keras_rnn_model_describe(const keras_rnn_model* model) {
  return model ? &model->info() : nullptr;
}

keras_rnn_status keras_rnn_model_part(const keras_rnn_model* model, int64_t number,
                                      keras_rnn_model** part) {
  return guarded({model, part}, [&] {
    if (number < 0 || number >= model->info().part_count) {
      throw std::invalid_argument("The model has no part " + std::to_string(number) + ".");
    }
    *part = new keras_rnn_model{model->loaded, 1 + number};
  });
}

keras_rnn_status keras_rnn_model_measure(const keras_rnn_model* model, const int64_t* input_steps,
                                         int64_t* output_steps) {
  return guarded({model, input_steps, output_steps}, [&] {
    const keras_rnn::ModelFile& file = model->loaded->file;
    keras_rnn::Workspace<float> space(file, model->pipeline());
    keras_rnn::measure_whole(model->pipeline(), space, input_steps);
    for (const auto& port : model->pipeline().outputs)
      *output_steps++ = space.sizes[port.place] / port.size;
  });
}

keras_rnn_status keras_rnn_model_run(const keras_rnn_model* model, int64_t batch,
                                     const int64_t* input_steps, const keras_rnn_buffer* inputs,
                                     int64_t input_count, const keras_rnn_buffer* outputs,
                                     int64_t output_count) {
  return guarded({model, input_steps, inputs, outputs}, [&] {
    const keras_rnn::ModelFile& file = model->loaded->file;
    keras_rnn::check_count("inputs", input_count, model->pipeline().inputs);
    keras_rnn::check_count("outputs", output_count, model->pipeline().outputs);
    if (batch < 0) throw std::invalid_argument("`batch` is negative.");
    const auto run = [&](const auto& typed) {
      keras_rnn::run_whole(file, model->pipeline(), *typed.engine, batch, input_steps, inputs,
                           outputs);
    };
    std::visit(run, model->loaded->typed);
  });
}

keras_rnn_status keras_rnn_stream_create(const keras_rnn_model* model, int64_t batch,
                                         keras_rnn_stream** stream) {
  return guarded({model, stream}, [&] {
    if (const char* refusal = model->info().stream_refusal) {
      throw std::invalid_argument(refusal);
    }
    if (batch < 1) throw std::invalid_argument("A stream needs a batch of at least one row.");
    const auto create = [&](const auto& typed) {
      *stream = new keras_rnn_stream{keras_rnn::make_stream(model->loaded, typed, batch)};
    };
    std::visit(create, model->loaded->typed);
  });
}

void keras_rnn_stream_destroy(keras_rnn_stream* stream) { delete stream; }

keras_rnn_status keras_rnn_stream_run(keras_rnn_stream* stream, int64_t frames,
                                      const keras_rnn_buffer* inputs, int64_t input_count,
                                      const keras_rnn_buffer* outputs, int64_t output_count) {
  return guarded({stream, inputs, outputs}, [&] {
    stream->with([&](auto& s) { s.run(frames, inputs, input_count, outputs, output_count); });
  });
}

void keras_rnn_stream_reset(keras_rnn_stream* stream) {
  if (stream) stream->with([](auto& s) { s.reset(); });
}

keras_rnn_status keras_rnn_stream_get_state(const keras_rnn_stream* stream, int64_t number,
                                            const keras_rnn_buffer* state) {
  return guarded({stream, state},
                 [&] { stream->with([&](auto& s) { s.get_state(number, *state); }); });
}

keras_rnn_status keras_rnn_stream_set_state(keras_rnn_stream* stream, int64_t number,
                                            const keras_rnn_buffer* state) {
  return guarded({stream, state},
                 [&] { stream->with([&](auto& s) { s.set_state(number, *state); }); });
}
