// The records of nandbg/_records.py, and the ring of nandbg/_ring.py that they go into.
#pragma once

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace nandbg {

constexpr uint32_t kUnknownCount = 0xFFFFFFFF;
constexpr size_t kInlineInputs = 4, kMaxInputs = 16384;
enum Kind : uint8_t { kValue = 1, kMoreInputs, kNode, kMoreLinks };

struct Stats {
  uint32_t nan = kUnknownCount, inf = kUnknownCount;
  double min = NAN, max = NAN, mean = NAN, norm = NAN;

  bool is_scanned() const { return nan != kUnknownCount; }
  bool is_pending() const { return !is_scanned() && inf != kUnknownCount; }
  bool is_non_finite() const { return is_scanned() && (nan || inf); }
};

struct Record {
  uint8_t kind = kValue, flags = 0;
  uint16_t output = 0;
  uint32_t site = 0, layout = 0, link = 0;
  int64_t step = 0;
  union {
    Stats stats{};
    uint64_t forward;  // of a node
  };
  uint64_t inputs[kInlineInputs] = {};
};
static_assert(sizeof(Record) == 96);

// One thread at a time.
class Ring {
 public:
  void attach(void* memory, size_t header_bytes) {
    header_ = static_cast<uint64_t*>(memory);
    records_ = reinterpret_cast<Record*>(static_cast<char*>(memory) + header_bytes);
  }

  uint64_t position() const { return header_ ? header_[kReserved] : 0; }

  uint64_t take_slot() { return header_ ? header_[kHeld]++ : 0; }

  // Whether so many records wait for their statistics that they must be fetched.
  bool is_backed_up() const {
    return header_ && header_[kReserved] - header_[kHead] > header_[kSlots] / 4;
  }

  uint64_t append(c10::ArrayRef<Record> records) {
    if (!header_) return 0;
    const uint64_t first = header_[kReserved], end = first + records.size();
    // A reader trusts what is below the head, and not what a reservation may have overwritten.
    __atomic_store_n(&header_[kReserved], end, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    const uint64_t mask = header_[kSlots] - 1;  // a power of two
    for (size_t i = 0; i < records.size(); ++i) records_[(first + i) & mask] = records[i];
    __builtin_prefetch(&records_[(end + 4) & mask], 1);
    if (!header_[kHeld]) __atomic_store_n(&header_[kHead], end, __ATOMIC_RELEASE);
    return first;
  }

  // With the continuation records that its inputs need.
  uint64_t append(Record record, c10::ArrayRef<uint64_t> inputs) {
    const size_t count = std::min(inputs.size(), kMaxInputs);
    std::copy_n(inputs.begin(), std::min(count, kInlineInputs), record.inputs);
    const uint64_t id = append(c10::ArrayRef<Record>(record));
    for (size_t start = kInlineInputs; start < count; start += kInlineInputs) {
      Record more;
      more.kind = record.kind == kNode ? kMoreLinks : kMoreInputs;
      more.output = start, more.link = start / kInlineInputs, more.step = record.step;
      std::copy_n(inputs.begin() + start, std::min(count - start, kInlineInputs), more.inputs);
      append(c10::ArrayRef<Record>(more));
    }
    return id;
  }

 private:
  enum Word { kSlots = 1, kReserved = 8, kHead = 9, kHeld = 10 };
  uint64_t* header_ = nullptr;
  Record* records_ = nullptr;
};

}  // namespace nandbg
