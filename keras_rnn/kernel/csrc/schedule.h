// Which thread computes which step of which row, and in what order.
//
// A row is only its valid steps, so masked steps cost nothing and their input is never read. Rows
// are independent: each part takes its own for the whole sequence, and waits for no other.
#pragma once

#include <vector>

#include "division.h"
#include "turn.h"

namespace keras_rnn {

// One valid step of one row. Positions count in processing order, masked steps included.
struct Entry {
  Index row;
  Index previous;  // the row's previous valid position, or -1
  Index position;
  Index next;  // the row's next valid position, or T
};

// Rows that advance together, longest first, so that those still running are always a prefix.
struct Band {
  std::vector<Index> rows;
  std::vector<Index> starts;  // entries before each step, and their total
  Index first_entry = 0;      // entries in earlier bands

  Index steps() const { return static_cast<Index>(starts.size()) - 1; }
  Index running(Index step) const { return starts[step + 1] - starts[step]; }
};

// The steps [begin, end) of a band. A band without valid steps has one empty chunk.
struct Chunk {
  const Band* band;
  Index begin, end;

  bool is_first() const { return begin == 0; }
  bool is_last() const { return end == band->steps(); }
  // The number of entries before a step: in this chunk, and in the whole schedule.
  Index offset(Index step) const { return band->starts[step] - band->starts[begin]; }
  Index first_entry() const { return band->first_entry + band->starts[begin]; }
};

class Schedule {
 public:
  Schedule(Index batch, Index steps, const unsigned char* mask, const Options& options,
           const Cost& cost);

  // A part is the bands of one thread, or one team, that works on rows of its own.
  const Division& division() const { return division_; }
  Index threads() const { return division_.parts * division_.threads; }
  Index widest_band() const { return widest_band_; }    // in rows
  Index longest_band() const { return longest_band_; }  // in entries

  // A pass holds this while it runs.
  Turn wait_for_turn() const { return {threads(), cores_, work_}; }

  // In order, each of at most `capacity` entries, which must be at least widest_band().
  std::vector<Chunk> chunks(Index part, Index capacity) const;

  // Step by step.
  void list_entries(const Chunk& chunk, std::vector<Entry>& entries) const;

  // The index of (row, position) among the B * T steps of the input.
  Index input_index(Index row, Index position) const {
    return row * steps_ + (go_backwards_ ? steps_ - 1 - position : position);
  }
  bool is_masked(Index row, Index position) const {
    return mask_ && !mask_[input_index(row, position)];
  }

 private:
  void find_valid_steps();
  void deal_rows(Index part_count);
  Band make_band(std::vector<Index> rows) const;

  Index steps_;
  const unsigned char* mask_;
  bool go_backwards_;
  Index cores_;
  double work_ = 0;
  Division division_;
  Index widest_band_ = 0, longest_band_ = 0;
  std::vector<Index> lengths_;
  std::vector<Index> positions_;  // (B, T): the valid ones of each row; only with a mask
  std::vector<std::vector<Band>> parts_;
};

}  // namespace keras_rnn
