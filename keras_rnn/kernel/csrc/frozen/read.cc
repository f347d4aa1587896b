// Reads a .krnn file. What depends on the length of the input is checked by workspace.h.
#include <algorithm>
#include <array>
#include <set>
#include <tuple>

#include "../program/words.h"
#include "model.h"

namespace keras_rnn {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is read in place");

constexpr std::uint32_t kFormatVersion = 2;
constexpr char kSignature[] = "\x89KRNN\r\n\x1a";
constexpr Index kMaxRank = 16, kMostParts = 256;
// Packing pads a matrix of one column to 16, and a model that streams has its stages twice.
constexpr Index kFreeBytes = 32 << 20, kBytesPerFileByte = 40;

struct Header {
  char signature[8];
  std::uint32_t version, checksum;
  std::uint64_t file_bytes;
};
static_assert(sizeof(Header) == ModelFile::kHeaderBytes);

[[noreturn]] void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

std::uint32_t crc32(const unsigned char* bytes, std::size_t count) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table = {};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      std::uint32_t rest = byte;
      for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320 : 0);
      table[byte] = rest;
    }
    return table;
  }();
  std::uint32_t crc = ~0u;
  for (std::size_t i = 0; i < count; ++i) crc = crc >> 8 ^ kTable[(crc ^ bytes[i]) & 0xFF];
  return ~crc;
}

class Reader : WordReader {
 public:
  Reader(const char* body, Index words, std::uint32_t version, ModelFile& file)
      : WordReader(body, words, "The file is damaged"), version_(version), file_(file) {}

  void read() {
    file_.number_bytes = within(4, 8);
    require(file_.number_bytes % 4 == 0, "its numbers are neither float32 nor float64");
    file_.memory_limit /= file_.number_bytes;
    list(file_.arrays, [&] { return array(); });
    file_.description = text();
    file_.stream_refusal = text();
    file_.wholes.push_back(pipeline(false));
    if (file_.stream_refusal.empty()) file_.stream = pipeline(true);
    for (Index parts = version_ > 1 ? within(0, kMostParts) : 0; parts > 0; --parts) {
      file_.wholes.push_back(pipeline(false));
    }
    require_end();
  }

 private:
  bool flag() { return within(0, 1); }
  Index size() { return within(1, kMaxLine); }
  Index offset() { return within(-kMaxLine, kMaxLine); }

  void spend(Index numbers) {
    spent_ += numbers;
    require(spent_ <= file_.memory_limit, "it asks for more memory than a file of its size may");
  }

  std::string text() {
    const Index bytes = within(0, INT32_MAX);
    const std::string found(take((bytes + kWordBytes - 1) / kWordBytes), bytes);
    require(found.find('\0') == found.npos, "a text holds a null character");
    return found;
  }

  // Each takes an even number of words, which keeps doubles aligned.
  const void* array() {
    const Index count = array_sizes_.emplace_back(within(1, INT32_MAX));
    require(next() == 0, "a number is out of range");
    return take((count * file_.number_bytes + 7) / 8 * 2);
  }

  Port port(Index places) {
    Port made{text(), static_cast<keras_rnn_type>(within(0, KERAS_RNN_BOOL)), flag(), {}, 1, 0, 0};
    for (Index rank = within(0, kMaxRank); rank > 0; --rank) {
      made.size *= made.shape.emplace_back(size());
      require(made.size <= kMaxLine, "a frame is too large");
    }
    made.place = within(0, places - 1);
    made.detail = within(0, kMaxLine);
    return made;
  }

  Pipeline pipeline(bool is_stream) {
    Pipeline made{size(), {}, {}, {}, {}, 0, 0, {}};
    list(made.inputs, [&] { return port(1); });
    made.value_count = made.inputs.size();
    list(made.stages, [&] { return stage(made.value_count, is_stream); });
    list(made.outputs, [&] { return port(made.value_count); });
    list(made.states, [&] { return port(made.stages.size()); });
    if (version_ > 1) made.delay = within(0, INT32_MAX), made.refusal = text();
    require(!made.inputs.empty() && !made.outputs.empty(), "it has no inputs or no outputs");
    for (const Port& state : made.states) {
      require(!state.has_time && state.size == state_size(made.stages[state.place], state.detail),
              "a state does not fit its stage");
    }
    return made;
  }

  static Index state_size(const Stage& stage, std::size_t number) {
    if (number < stage.program.states.size()) return stage.program.states[number].width;
    number -= stage.program.states.size();
    if (number >= stage.windows.size()) return 0;
    return stage.windows[number].history * stage.windows[number].frame;
  }

  Stage stage(Index& values, bool is_stream) {
    Stage made = {};
    made.number = stage_count_++;
    made.label = text();
    const Index words = within(1, INT32_MAX);
    made.program = parse(take(words), words);
    list(made.arrays, [&] { return within(0, file_.arrays.size() - Index{1}); });
    made.clock = {within(0, values - 1), size(), within(0, kMaxLine), offset(), size()};
    made.is_layer_loop = within(0, !is_stream);
    made.go_backwards = flag();
    made.zero_output_for_mask = flag();
    list(made.windows, [&] { return window(values, is_stream); });
    list(made.keeps_only_last, [&] { return flag(); });
    made.joins_rows = version_ > 1 && within(0, !is_stream);
    check_program(made);
    check_ends(made);
    made.first_result = values;
    values += made.keeps_only_last.size();
    return made;
  }

  Window window(Index values, bool is_stream) {
    const Window made{within(0, values - 1),
                      size(),
                      size(),
                      size(),
                      offset(),
                      offset(),
                      up_to(Window::Anchor::kCentre),
                      up_to(is_stream ? Window::Fit::kLowestPadded : Window::Fit::kMirrored),
                      within(0, is_stream * kMaxLine)};
    const bool is_plain = made.taps == 1 && (made.stride == 0 || made.stride == 1) &&
                          made.start == 0 && made.anchor == Window::Anchor::kFirst;
    require(is_plain || made.fit != Window::Fit::kExact, "a window does not fit its steps");
    spend(made.history * made.frame);
    return made;
  }

  void check_program(const Stage& stage) {
    const Program& program = stage.program;
    require(!program.is_backward && !program.lines[kSaved], "a program is for training");
    for (const auto& phase : program.phases) {
      for (const Instruction& i : phase) {
        require(i.opcode <= Opcode::kMatrixProduct, "a program is for training");
      }
    }
    require(stage.arrays.size() == program.parameters.size(), "a program lacks its weights");
    for (std::size_t i = 0; i < stage.arrays.size(); ++i) {
      const Program::Parameter& parameter = program.parameters[i];
      const Index count = parameter.rows * parameter.columns;
      require(!parameter.is_per_step(), "a program is for training");
      require(array_sizes_[stage.arrays[i]] == count, "weights have another size than is needed");
      if (parameter.place >= 0) spend(count);  // or copying them could take for ever
    }
    spend(program.stride(kShared) + program.stride(kStep));
    require(program.stride(kChunk) <= file_.memory_limit, "a program's lines are too long");
    for (const auto& [number, first_row, rows, is_transposed] : program.matrices) {
      require(!is_transposed, "a program is for training");
      const Index columns = program.parameters[number].columns;
      if (packed_.insert({stage.arrays[number], first_row, rows, columns}).second) {
        spend((rows + 2) * whole_places(columns));
      }
    }
  }

  void check_ends(const Stage& stage) const {
    const Program& program = stage.program;
    const char* const misfit = "a stage does not fit its program";
    std::vector<Program::Sequence> taken = program.inputs;
    const std::size_t states = stage.is_layer_loop ? program.states.size() : 0;
    for (std::size_t i = 0; i < states; ++i) {
      taken.push_back({Timing::kRow, program.states[i].width});
    }
    if (stage.is_layer_loop && stage.windows.size() > taken.size()) {
      taken.push_back({Timing::kInput, 1});
    }
    require(stage.windows.size() == taken.size(), misfit);
    for (std::size_t i = 0; i < taken.size(); ++i) {
      const Window& window = stage.windows[i];
      require(window.frame * window.taps == taken[i].width, misfit);
      const Timing timing = window.stride ? Timing::kInput : Timing::kRow;
      const bool is_whole = window.fit == Window::Fit::kExact && taken[i].timing == timing;
      require(is_whole || !stage.is_layer_loop, misfit);
    }
    const std::vector<bool>& only_last = stage.keeps_only_last;
    const std::size_t outputs = program.outputs.size();
    require(outputs > 0 && only_last.size() == outputs + states, misfit);
    for (std::size_t i = 0; stage.is_layer_loop && i < only_last.size(); ++i) {
      require(only_last[i] == (i >= outputs || only_last[0]), misfit);
      require(i >= outputs || program.outputs[i].timing == Timing::kOutput, misfit);
    }
  }

  const std::uint32_t version_;
  ModelFile& file_;
  std::vector<Index> array_sizes_;
  std::set<std::tuple<Index, Index, Index, Index>> packed_;
  Index stage_count_ = 0, spent_ = 0;
};

}  // namespace

void ModelFile::check_header(const void* start, std::size_t file_bytes) {
  Header header = {};
  if (file_bytes > 0) std::memcpy(&header, start, std::min(file_bytes, sizeof header));
  if (std::memcmp(header.signature, kSignature, sizeof header.signature) != 0) {
    refuse(std::memcmp(header.signature + 1, "KRNN", 4) == 0
               ? "The file was changed by being copied as text. Copy it again, as a binary file."
               : "The file is no frozen model. Make one with keras_rnn.freeze(model).save(path).");
  }
  if (header.version > kFormatVersion) {
    refuse("The file has format version " + std::to_string(header.version) +
           ", and this keras_rnn reads up to version " + std::to_string(kFormatVersion) +
           ". Upgrade keras_rnn.");
  }
  if (file_bytes < sizeof header || header.version == 0) {
    refuse("The file is damaged: its header is not whole.");
  }
  if (header.file_bytes != file_bytes || file_bytes % kWordBytes != 0) {
    refuse("The file is damaged: it has " + std::to_string(file_bytes) + " bytes of " +
           std::to_string(header.file_bytes) + ".");
  }
}

ModelFile::ModelFile(const Buffer& content, std::size_t bytes)
    : memory_limit(kFreeBytes + kBytesPerFileByte * bytes) {
  check_header(content.as<void>(), bytes);
  const std::size_t body_bytes = bytes - kHeaderBytes;
  if (content.as<Header>()->checksum !=
      crc32(content.as<unsigned char>() + kHeaderBytes, body_bytes)) {
    refuse("The file is damaged: its checksum is not that of its content.");
  }
  const std::uint32_t version = content.as<Header>()->version;
  Reader(content.as<char>() + kHeaderBytes, body_bytes / kWordBytes, version, *this).read();
}

}  // namespace keras_rnn
