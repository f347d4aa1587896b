// The C API of frozen models, on the files in tests/data: the results that Keras gave, no
// allocation in a stream, and no crash whatever a file holds.
#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "check.h"
#include "keras_rnn.h"

namespace {

using Bytes = std::vector<unsigned char>;
using Model = std::unique_ptr<keras_rnn_model, void (*)(keras_rnn_model*)>;
using Stream = std::unique_ptr<keras_rnn_stream, void (*)(keras_rnn_stream*)>;

constexpr std::size_t kHeaderBytes = 24;
constexpr const char* kFiles[] = {"frozen_format_1.krnn",        "frozen_format_1_text.krnn",
                                  "frozen_format_1_speech.krnn", "frozen_format_2.krnn",
                                  "frozen_format_2_mel.krnn",    "frozen_format_2_translator.krnn"};

Bytes fixture(const char* name) {
  std::ifstream file(std::string(TEST_DATA "/") + name, std::ios::binary);
  CHECK(file, "%s", name);
  return {std::istreambuf_iterator<char>(file), {}};
}

Model read(const Bytes& bytes) {
  keras_rnn_model* model = nullptr;
  const auto status = keras_rnn_model_read(bytes.data(), bytes.size(), nullptr, &model);
  // With 32 bits, what a file may ask for can be more than there are addresses for.
  const bool is_too_large = sizeof(void*) == 4 && !model && status == KERAS_RNN_OUT_OF_MEMORY;
  CHECK(status == (model ? KERAS_RNN_OK : KERAS_RNN_INVALID_ARGUMENT) || is_too_large, "%s",
        keras_rnn_error());
  return {model, keras_rnn_model_close};
}

Stream stream_of(const Model& model, int64_t batch) {
  keras_rnn_stream* stream = nullptr;
  keras_rnn_stream_create(model.get(), batch, &stream);
  return {stream, keras_rnn_stream_destroy};
}

// Zeros and ones, which suit tokens and masks too. Each has just its size, for the sanitizers.
struct Buffers {
  template <class Steps>
  Buffers(keras_rnn_ports ports, int64_t batch, Steps steps_of) : count(ports.count) {
    for (int64_t i = 0; i < count; ++i) {
      const keras_rnn_port& port = ports.items[i];
      auto& numbers = memory.emplace_back(batch * port.size * (port.has_time ? steps_of(i) : 1));
      for (std::size_t k = 0; k < numbers.size(); ++k) numbers[k] = k % 3 != 1;
      items.push_back({numbers.data(), static_cast<int64_t>(numbers.size()), KERAS_RNN_FLOAT32});
    }
  }

  const int64_t count;
  std::vector<std::vector<float>> memory;
  std::vector<keras_rnn_buffer> items;
};

struct Block {
  Block(const keras_rnn_model_info& info, int64_t batch, int64_t periods)
      : frames(periods * info.stream_period),
        inputs(info.stream_inputs, batch, [&](int64_t) { return frames; }),
        outputs(
            info.stream_outputs, batch,
            [&](int64_t i) { return periods * info.stream_outputs.items[i].frames_per_period; }),
        states(info.stream_states, batch, [](int64_t) { return 1; }) {}

  bool run(const Stream& stream) const {
    bool has_run = keras_rnn_stream_run(stream.get(), frames, inputs.items.data(), inputs.count,
                                        outputs.items.data(), outputs.count) == KERAS_RNN_OK;
    for (int64_t i = 0; i < states.count; ++i) {
      has_run &= keras_rnn_stream_get_state(stream.get(), i, &states.items[i]) == KERAS_RNN_OK &&
                 keras_rnn_stream_set_state(stream.get(), i, &states.items[i]) == KERAS_RNN_OK;
    }
    return has_run;
  }

  const int64_t frames;
  Buffers inputs, outputs, states;
};

// One array of the .npz file, which is not compressed.
template <class Item>
std::vector<Item> recorded(const std::string& name, std::size_t count) {
  const Bytes bytes = fixture("frozen_format_1_expected.npz");
  const std::string archive(bytes.begin(), bytes.end());
  const std::size_t start = archive.find('\n', archive.find("'shape'", archive.find(name))) + 1;
  CHECK(start > 0 && start + count * sizeof(Item) < bytes.size(), "%s", name.c_str());
  std::vector<Item> items(count);
  std::memcpy(items.data(), &bytes[start], count * sizeof(Item));
  return items;
}

template <class Real>
void test_results(const std::string& name, double tolerance) {
  constexpr int64_t kBatch = 3, kSteps = 12;
  keras_rnn_model* opened = nullptr;
  keras_rnn_model_open((TEST_DATA "/" + name + ".krnn").c_str(), nullptr, &opened);
  CHECK(opened, "%s", keras_rnn_error());
  const Model model(opened, keras_rnn_model_close);
  const keras_rnn_model_info& info = *keras_rnn_model_describe(opened);
  const std::vector<int64_t> taken(info.inputs.count, kSteps);
  std::vector<int64_t> given(info.outputs.count);
  keras_rnn_model_measure(opened, taken.data(), given.data());
  Buffers inputs(info.inputs, kBatch, [&](int64_t i) { return taken[i]; });
  for (int64_t i = 0; i < inputs.count; ++i) {
    std::vector<float>& numbers = inputs.memory[i];  // or the bits of as many tokens
    const auto stored = recorded<float>(name + "/input_" + std::to_string(i), numbers.size());
    std::memcpy(numbers.data(), stored.data(), numbers.size() * sizeof(float));
    if (info.inputs.items[i].type == KERAS_RNN_INT32) inputs.items[i].type = KERAS_RNN_INT32;
  }
  const auto compare = [&](auto run) {
    std::vector<std::vector<double>> found(given.size());
    std::vector<keras_rnn_buffer> outputs;
    for (std::size_t i = 0; i < given.size(); ++i) {
      found[i].assign(kBatch * given[i] * info.outputs.items[i].size, NAN);
      outputs.push_back({found[i].data(), int64_t(found[i].size()), KERAS_RNN_FLOAT64});
    }
    CHECK(run(outputs.data()) == KERAS_RNN_OK, "%s", keras_rnn_error());
    for (std::size_t i = 0; i < given.size(); ++i) {
      const auto expected = recorded<Real>(name + "/output_" + std::to_string(i), found[i].size());
      for (std::size_t k = 0; k < expected.size(); ++k) {
        CHECK(std::abs(found[i][k] - expected[k]) < tolerance, "%s: %g for %g", name.c_str(),
              found[i][k], expected[k]);
      }
    }
  };
  compare([&](const keras_rnn_buffer* outputs) {
    return keras_rnn_model_run(opened, kBatch, taken.data(), inputs.items.data(), inputs.count,
                               outputs, given.size());
  });
  if (info.stream_refusal) return;
  compare([&](const keras_rnn_buffer* outputs) {
    return keras_rnn_stream_run(stream_of(model, kBatch).get(), kSteps, inputs.items.data(),
                                inputs.count, outputs, given.size());
  });
}

void test_streams(const Model& model) {
  const keras_rnn_model_info& info = *keras_rnn_model_describe(model.get());
  std::vector<std::vector<float>> results[3];
  const auto work = [&](int i) {
    const Stream stream = stream_of(model, 2);
    const long before_blocks = allocations;
    const Block small(info, 2, 1), large(info, 2, 150);
    const long before = allocations;
    CHECK(before > before_blocks, "allocations are not counted");
    CHECK(large.run(stream), "%s", keras_rnn_error());
    keras_rnn_stream_reset(stream.get());
    for (int k = 0; k < 20; ++k)
      CHECK((k % 7 ? small : large).run(stream), "%s", keras_rnn_error());
    CHECK(allocations == before, "%ld allocations", allocations - before);
    results[i] = small.outputs.memory;
  };
  std::thread first(work, 0), second(work, 1);
  first.join(), second.join();
  work(2);
  CHECK(results[0] == results[2] && results[1] == results[2], "threads disturb each other");
}

// More threads than there are prepared workspaces must each get their own.
void test_many_streams() {
  const Model model = read(fixture("frozen_format_2.krnn"));
  std::vector<std::vector<std::vector<float>>> results(24);
  const auto work = [&](std::size_t i) {
    const Stream stream = stream_of(model, 1), idle = stream_of(model, 1);
    const Block block(*keras_rnn_model_describe(model.get()), 1, 7);
    for (int call = 0; call < 100; ++call) {
      CHECK(block.run(idle) && block.run(stream), "%s", keras_rnn_error());
      if (i > 0) keras_rnn_stream_reset(idle.get());
    }
    results[i] = block.outputs.memory;
  };
  work(0);
  std::vector<std::thread> threads;
  for (std::size_t i = 1; i < results.size(); ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
  CHECK(std::count(results.begin(), results.end(), results[0]) == 24, "streams disturb each other");
}

void test_wrong_calls() {
  Model model = read(fixture(kFiles[0]));
  const Stream stream = stream_of(model, 1);
  const auto refuses = [&](const char* cause, auto spoil) {
    Block block(*keras_rnn_model_describe(model.get()), 1, 1);
    spoil(block);
    CHECK(!block.run(stream) && std::strstr(keras_rnn_error(), cause), "%s", keras_rnn_error());
  };
  refuses("must have 1 x 3 numbers", [](Block& block) { block.inputs.items[0].count = 4; });
  refuses("must have 1 x 2 numbers", [](Block& block) { block.outputs.items[0].count = 1; });
  refuses("'state_0' must have", [](Block& block) { block.states.items[0].count = 1; });
  refuses("no data", [](Block& block) { block.inputs.items[0].data = nullptr; });
  refuses("no type", [](Block& block) { block.inputs.items[0].type = 9; });
  CHECK(!stream_of(model, 0) && !stream_of(model, INT64_MAX), "a batch that cannot be");
  keras_rnn_model* missing = nullptr;
  CHECK(keras_rnn_model_open(TEST_DATA "/missing", nullptr, &missing) == KERAS_RNN_SYSTEM_ERROR &&
            errno == ENOENT,
        "%s", keras_rnn_error());
  CHECK(keras_rnn_model_part(model.get(), 0, &missing) == KERAS_RNN_INVALID_ARGUMENT, "no part");
  const Block block(*keras_rnn_model_describe(model.get()), 1, 1);
  model.reset();
  CHECK(block.run(stream), "a stream outlives its model");
}

// Returns whether it ran. What would only take long is left out.
bool run_somehow(const Model& model, std::mt19937& random) {
  constexpr int64_t kMostNumbers = 1 << 18;
  const keras_rnn_model_info& info = *keras_rnn_model_describe(model.get());
  const auto is_small = [](keras_rnn_ports ports, auto steps_of) {
    double numbers = 0;
    for (int64_t i = 0; i < ports.count; ++i) numbers += 1.0 * ports.items[i].size * steps_of(i);
    return numbers < kMostNumbers;
  };
  const int64_t batch = 1 + random() % 3;
  const std::vector<int64_t> taken(info.inputs.count, 1 + random() % 24);
  std::vector<int64_t> given(info.outputs.count);
  const auto input_steps = [&](int64_t i) { return taken[i]; };
  const auto output_steps = [&](int64_t i) { return given[i]; };
  bool has_run = keras_rnn_model_measure(model.get(), taken.data(), given.data()) == KERAS_RNN_OK &&
                 is_small(info.inputs, input_steps) && is_small(info.outputs, output_steps);
  if (has_run) {
    const Buffers inputs(info.inputs, batch, input_steps),
        outputs(info.outputs, batch, output_steps);
    has_run =
        keras_rnn_model_run(model.get(), batch, taken.data(), inputs.items.data(), inputs.count,
                            outputs.items.data(), outputs.count) == KERAS_RNN_OK;
  }
  for (int64_t number = 0; number < info.part_count; ++number) {
    keras_rnn_model* part = nullptr;
    CHECK(keras_rnn_model_part(model.get(), number, &part) == KERAS_RNN_OK, "%s",
          keras_rnn_error());
    has_run |= run_somehow({part, keras_rnn_model_close}, random);
  }
  const auto frames = [&](int64_t i) { return info.stream_outputs.items[i].frames_per_period; };
  if (!is_small(info.stream_inputs, [&](int64_t) { return info.stream_period; }) ||
      !is_small(info.stream_outputs, frames)) {
    return has_run;
  }
  if (const Stream stream = stream_of(model, batch)) {
    for (int call = 0; call < 2; ++call)
      has_run |= Block(info, batch, 1 + random() % 4).run(stream);
  }
  return has_run;
}

// As whoever forges a file would, so that the damage gets past the header.
void add_checksum(Bytes& bytes) {
  static const auto table = [] {
    std::vector<uint32_t> made;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t& rest = made.emplace_back(byte);
      for (int bit = 0; bit < 8; ++bit) rest = rest & 1 ? rest >> 1 ^ 0xEDB88320 : rest >> 1;
    }
    return made;
  }();
  uint32_t crc = ~0u;
  for (auto byte = bytes.begin() + kHeaderBytes; byte != bytes.end(); ++byte) {
    crc = table[(crc ^ *byte) & 255] ^ crc >> 8;
  }
  const uint64_t size = bytes.size();
  std::memcpy(&bytes[12], &(crc = ~crc), sizeof crc);
  std::memcpy(&bytes[16], &size, sizeof size);
}

void mutate(Bytes& bytes, std::mt19937& random) {
  const std::size_t words = (bytes.size() - kHeaderBytes) / 4;
  if (words == 0) return;
  const auto place = [&] { return bytes.begin() + kHeaderBytes + random() % words * 4; };
  const auto at = place();
  const auto run_end = at + std::min<std::ptrdiff_t>(4 + random() % 32 * 4, bytes.end() - at);
  uint32_t word, other;
  std::memcpy(&word, &*at, 4);
  std::memcpy(&other, &*place(), 4);
  const uint32_t choices[] = {0,
                              1,
                              2,
                              ~0u,
                              word + 1,
                              word - 1,
                              word + 16,
                              word * 2,
                              word / 2,
                              0 - word,
                              other,
                              1u << random() % 32,
                              1 << 24,
                              1 << 20,
                              ~0u >> 1,
                              ~0u << 24,
                              uint32_t(random() % 64)};
  switch (random() % 40) {
    case 0:
      bytes.erase(at, run_end);
      break;
    case 1:
      bytes.erase(at, bytes.end());
      break;
    case 2: {
      const Bytes run(at, run_end);
      bytes.insert(place(), run.begin(), run.end());
      break;
    }
    default:
      std::memcpy(&*at, &choices[random() % std::size(choices)], 4);
  }
}

void test_damage(const Bytes& good, long rounds) {
  std::mt19937 random(good.size());
  for (int i = 0; i < 200; ++i) {
    Bytes bytes = good;
    bytes[i < 32 ? i : random() % bytes.size()] ^= 1 << random() % 8;
    CHECK(!read(bytes), "a changed bit goes unnoticed");
    CHECK(!read({good.begin(), good.begin() + 1 + (i < 32 ? i : random() % (good.size() - 1))}),
          "cut");
  }
  long refused = 0, ran = 0;
  for (long round = 0; round < rounds; ++round) {
    Bytes bytes = good;
    for (int left = 1 + random() % 3; left > 0; --left) mutate(bytes, random);
    add_checksum(bytes);
    const Model model = read(bytes);
    model ? ran += run_somehow(model, random) : ++refused;
  }
  CHECK(refused > rounds / 10 && ran > rounds / 10, "%ld refused, %ld ran", refused, ran);
}

}  // namespace

void test_frozen_models() {
  const char* const rounds = std::getenv("FUZZ_ROUNDS");
  test_results<float>("frozen_format_1", 1e-5);
  test_results<float>("frozen_format_1_speech", 1e-5);
  test_results<double>("frozen_format_1_text", 1e-12);
  test_wrong_calls();
  test_many_streams();
  for (const char* name : kFiles) {
    const Bytes bytes = fixture(name);
    const Model model = read(bytes);
    CHECK(model, "%s", keras_rnn_error());
    if (!keras_rnn_model_describe(model.get())->stream_refusal) test_streams(model);
    test_damage(bytes, rounds ? std::atol(rounds) : 1000);
  }
}
