// What is on the tape. tracer/_probes/tape.py says what it is for, and taping.h fills it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <atomic>
#include <vector>

namespace nandbg {

// A value is a word that starts with its tag, and then:
enum class Tag : uint8_t {
  none,
  truth,    // nothing: the rest of the word is the value
  other,    // nothing: the rest is its place in `others`
  integer,  // a word
  real,     // a word
  list,     // as many values as the rest of the word says
  dense,    // its offset, sizes and strides. The word has a dtype, a dimension, a flag and an id
  sparse,   // two dense tensors, and a list of sizes
};

// Words that are appended with no check, once there is room for them.
class Words {
 public:
  int64_t* extend(size_t count) {
    if (size_ + count > words_.size()) grow(2 * (size_ + count));
    return &words_[std::exchange(size_, size_ + count)];
  }
  void add(int64_t word) { *extend(1) = word; }
  void add(Tag tag, int64_t rest = 0) { add(rest << 8 | int(tag)); }
  void add(const Words& more) { std::copy_n(more.data(), more.size_, extend(more.size_)); }
  void clear() { size_ = 0; }
  size_t size() const { return size_; }
  const int64_t* data() const { return words_.data(); }
  int64_t& operator[](size_t at) { return words_[at]; }

 private:
  [[gnu::cold, gnu::noinline]] void grow(size_t size) { words_.resize(size); }

  std::vector<int64_t> words_;
  size_t size_ = 0;
};

// A storage's place on a tape.
struct TapeMark {
  uint32_t reel = 0, id = 0;
  int32_t held = -1;         // its place in `outside`, unless an op on the tape made it
  bool is_stale = false;     // something that is not on the tape has written to it since
  bool was_outside = false;  // on an earlier tape too, so the program is keeping it
};

struct Held {
  uint32_t id, family;
  size_t undos_before;
  c10::weak_intrusive_ptr<c10::StorageImpl> weak;
  c10::Storage strong;
  bool is_read = false, is_saved = false, is_spoilt = false;
};

struct Undo {
  Words view;
  c10::IValue indices;
  at::Tensor values;
};

// What a restart frees. That may run Python, so it is moved out and freed after the lock is.
struct TapeHoldings {
  std::vector<Held> outside;
  std::vector<Undo> undos;
  std::vector<c10::IValue> others;
};

struct Tape {
  std::atomic<bool> is_on{false};
  int64_t allowance = 0;

  uint32_t reel = 1;  // counts the restarts
  // For each op: its number, site, step and grad mode, a device and a random state, the list of
  // arguments, how many outputs it has, and for each a position, an item, a record and a tensor.
  Words words;
  std::vector<std::pair<size_t, at::Device>> storages;
  TapeHoldings kept;
  int64_t kept_bytes = 0, work = 0;
  bool is_open = false;  // it has ops that a backward pass may go through
  bool may_cut = false, keeps_whole = false;

  int64_t bytes() const { return kept_bytes + 8 * words.size() + 16 * storages.size(); }

  [[nodiscard]] TapeHoldings restart() {
    ++reel, words.clear(), storages.clear();
    kept_bytes = work = 0;
    is_open = may_cut = keeps_whole = false;
    TapeHoldings empty;
    empty.outside.reserve(kept.outside.size());
    return std::exchange(kept, std::move(empty));
  }
};

// An op that has begun.
struct Draft {
  Words words;
  uint32_t reel = 0;  // 0 if it is left off the tape
  bool is_begun = false;
};

}  // namespace nandbg
