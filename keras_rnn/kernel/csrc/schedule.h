// Which thread computes which step of which row, and in what order.
//
// A row is only its valid steps, so masked steps cost nothing and their input is never read. Rows
// are independent: each part takes its own for the whole sequence, and waits for no other.
#pragma once

#include <vector>

#include "division.h"
#include "reservation.h"

namespace keras_rnn {

// One valid step of one row. Positions count in processing order, masked steps included.
struct Entry {
  Index row;
  Index previous;  // the row's previous valid position, or -1
  Index position;
  Index next;  // the row's next valid position, or T
};

// Rows that advance together, longest first, so that those still running are always a prefix.
struct RowGroup {
  std::vector<Index> rows;
  std::vector<Index> starts;  // entries before each step, and their total
  Index first_entry = 0;      // entries in earlier groups

  Index steps() const { return static_cast<Index>(starts.size()) - 1; }
  Index running(Index step) const { return starts[step + 1] - starts[step]; }
};

// The steps [begin, end) of a group. A group without valid steps has one empty chunk.
struct Chunk {
  const RowGroup* group;
  Index begin, end;

  bool is_first() const { return begin == 0; }
  bool is_last() const { return end == group->steps(); }
  // The number of entries before a step: in this chunk, and in the whole schedule.
  Index offset(Index step) const { return group->starts[step] - group->starts[begin]; }
  Index first_entry() const { return group->first_entry + group->starts[begin]; }
};

class Schedule {
 public:
  Schedule(Index batch, Index steps, const unsigned char* mask, const Options& options,
           const Cost& cost);

  // A part is the groups of one thread, or one team, that works on rows of its own.
  const Division& division() const { return division_; }
  Index threads() const { return division_.parts * division_.threads; }
  Index widest_group() const { return widest_group_; }    // in rows
  Index longest_group() const { return longest_group_; }  // in entries

  // A pass holds this while it runs.
  CoreReservation reserve_cores() const { return {threads(), cores_, work_}; }

  // In order, each of at most `capacity` entries, which must be at least widest_group().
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
  void deal_rows(Index part_count, Index most_rows);
  RowGroup make_group(std::vector<Index> rows) const;

  Index steps_;
  const unsigned char* mask_;
  bool go_backwards_;
  Index cores_;
  double work_ = 0;
  Division division_;
  Index widest_group_ = 0, longest_group_ = 0;
  std::vector<Index> lengths_;
  std::vector<Index> positions_;  // (B, T): the valid ones of each row; only with a mask
  std::vector<std::vector<RowGroup>> parts_;
};

}  // namespace keras_rnn
