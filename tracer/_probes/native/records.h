// The records of nandbg/_format/records.py, and the ring that they go into.
#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "constants.h"  // written by constants.py
#include "portable.h"

namespace nandbg {

// A tensor's counts of NaN and Inf, and four figures on its finite elements.
struct Stats {
  uint32_t nan = kUnknownCount, inf = kUnknownCount;
  double min = NAN, max = NAN, mean = NAN, norm = NAN;

  bool is_scanned() const { return nan != kUnknownCount; }
  bool is_non_finite() const { return is_scanned() && (nan || inf); }
  uint32_t non_finite() const { return is_scanned() ? nan + inf : 0; }
  uint8_t flags() const { return is_scanned() ? (nan ? kHasNan : 0) | (inf ? kHasInf : 0) : 0; }
};

// Where a device's statistics will be, and what was written. tracer/_measure/slots.py has its twin.
struct Pending {
  uint32_t slot;
  bool reads_part, is_solid;
  uint64_t left_in_place, start, end;
};

// One record. Its kind says which member of each union it has.
struct Record {
  Kind kind = Kind::value;
  uint8_t flags = 0;
  uint16_t output = 0;
  uint32_t site = 0;
  union {
    uint32_t layout = 0;
    uint32_t parameter;  // of a node
  };
  uint32_t link = 0;
  int64_t step = 0;
  union {
    Stats stats{};
    Pending pending;
    uint64_t forward;  // of a node
  };
  uint64_t inputs[kInlineInputs] = {};

  Stats known_stats() const { return kind == Kind::value ? stats : Stats{}; }
};
static_assert(sizeof(Record) == kRecordBytes);
static_assert(offsetof(Record, site) == value_offset::site);
static_assert(offsetof(Record, layout) == value_offset::layout);
static_assert(offsetof(Record, link) == value_offset::link);
static_assert(offsetof(Record, step) == value_offset::step);
static_assert(offsetof(Record, stats.nan) == value_offset::nan_count);
static_assert(offsetof(Record, stats.norm) == value_offset::norm);
static_assert(offsetof(Record, inputs) == value_offset::inputs);
static_assert(offsetof(Record, pending.end) == pending_offset::end);
static_assert(offsetof(Record, pending.left_in_place) == pending_offset::left_in_place);
static_assert(offsetof(Record, pending.is_solid) == pending_offset::is_solid);
static_assert(offsetof(Record, forward) == node_offset::forward);

// Appends records to the mapped ring file. One thread at a time.
class Ring {
 public:
  void attach(void* memory) {
    header_ = static_cast<uint64_t*>(memory);
    records_ = reinterpret_cast<Record*>(static_cast<char*>(memory) + kHeaderBytes);
  }

  uint64_t position() const { return header_ ? header_[kReservedWord] : 0; }

  uint64_t take_slot() { return header_ ? header_[kHeldWord]++ : 0; }

  bool has_deferred() const { return header_ && header_[kHeldWord]; }

  // Whether so many records wait for their statistics that they must be fetched.
  bool is_backed_up() const {
    return header_ &&
           header_[kReservedWord] - header_[kHeadWord] > header_[kSlotsWord] / kWaitingShare;
  }

  // Of a value's record. If that has been overwritten, it is of another.
  double least_of(uint64_t id) const {
    return header_ ? records_[id & (header_[kSlotsWord] - 1)].stats.min : NAN;
  }

  uint64_t append(c10::ArrayRef<Record> records) {
    if (!header_) return 0;
    const uint64_t first = header_[kReservedWord], end = first + records.size();
    // A reader trusts what is below the head, and not what a reservation may have overwritten.
    NANDBG_STORE(header_[kReservedWord], end, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    const uint64_t mask = header_[kSlotsWord] - 1;  // a power of two
    for (size_t i = 0; i < records.size(); ++i) records_[(first + i) & mask] = records[i];
    const char* const ahead = reinterpret_cast<const char*>(&records_[(end + 4) & mask]);
    NANDBG_PREFETCH(ahead, 1), NANDBG_PREFETCH(ahead + kRecordBytes / 2, 1);
    if (!header_[kHeldWord]) NANDBG_STORE(header_[kHeadWord], end, std::memory_order_release);
    return first;
  }

  // With the continuation records that its inputs need.
  uint64_t append(Record record, c10::ArrayRef<uint64_t> inputs) {
    for (size_t i = 0; i < kInlineInputs; ++i) record.inputs[i] = i < inputs.size() ? inputs[i] : 0;
    const uint64_t id = append(c10::ArrayRef<Record>(record));
    if (inputs.size() > kInlineInputs) [[unlikely]]
      continue_with(record, inputs);
    return id;
  }

 private:
  [[gnu::noinline]] void continue_with(const Record& record, c10::ArrayRef<uint64_t> inputs) {
    const size_t count = std::min<size_t>(inputs.size(), kMaxInputs);
    for (size_t start = kInlineInputs; start < count; start += kInlineInputs) {
      Record more;
      more.kind = record.kind == Kind::node ? Kind::more_links : Kind::more_inputs;
      more.output = start, more.link = start / kInlineInputs, more.step = record.step;
      std::copy_n(
          inputs.begin() + start, std::min<size_t>(count - start, kInlineInputs), more.inputs);
      append(c10::ArrayRef<Record>(more));
    }
  }

  uint64_t* header_ = nullptr;
  Record* records_ = nullptr;
};

}  // namespace nandbg
