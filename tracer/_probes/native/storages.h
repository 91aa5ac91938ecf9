// What the probe knows about each live storage.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <vector>

#include "labels.h"
#include "tape.h"

namespace nandbg {

using Allocation = std::tuple<uint32_t, int64_t, uint64_t>;  // a site, a step and a record

struct Patch;

// The partial writes that routine ops have made since Python last looked.
struct Patches {
  Label rest;  // of the elements that no patch covers
  std::deque<std::shared_ptr<Patch>> latest;
};

// What is known of a storage's non-finite values.
struct Marks {
  bool is_set = false;       // it may hold some
  bool is_replaced = false;  // by a routine op, so the taint that Python has is out of date
  bool is_mixed = false;  // its elements come from different lines, which only Python tells apart
  SharedLabel label{};    // of them all. None until Python has been asked for it
  std::unique_ptr<Patches> patches{};
};

// The norm of a large table, kept up to date from the rows that each update touches.
struct Tally {
  double squares = 0;
  int64_t credit = 0;  // elements that may still be touched before it is scanned anew
  uint64_t since = 0;  // the record at which it last was
};

// What is known about one storage.
struct StorageState {
  uint64_t writer = 0;
  TapeMark tape;
  Marks marks;
  Allocation allocation;  // until an op writes all of it
  // Of the whole storage, if its last write covered it.
  Stats stats;
  Tally tally;
  uint32_t most_non_finite = 0;  // in any view so far
  // The leaf that was last looked up here, and its parameter id.
  const void* leaf = nullptr;
  uint32_t parameter = 0;
};

// Of a tensor that has one. `storage()` is a virtual call into another library.
inline const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

inline bool covers_storage(const at::Tensor& tensor) {
  return tensor.nbytes() >= storage_of(tensor).nbytes() && tensor.is_non_overlapping_and_dense();
}

// An expanded view counts too.
inline bool spans_storage(const at::Tensor& tensor) {
  size_t bytes = tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    bytes *= tensor.stride(dim) ? tensor.size(dim) : 1;
  return bytes >= tensor.storage().nbytes();
}

// A weak reference keeps a storage's address from being reused while it is a key here. Expired
// ones pin small blocks that fragment the heap, so the youngest are swept most often.
// One thread at a time, and a reference is good until the next call.
class Storages {
 public:
  StorageState& of(const at::Tensor& tensor) {
    const auto found = states_.find(storage_of(tensor).unsafeGetStorageImpl());
    return found != states_.end() ? *found->second : add(tensor.storage());
  }

  [[gnu::noinline]] void sweep(size_t youngest) {
    auto kept = by_age_.end() - std::min(youngest, by_age_.size());
    for (auto storage = kept; storage != by_age_.end(); ++storage) {
      if (storage->expired()) {
        const auto found = states_.find(storage->_unsafe_get_target());
        *found->second = {};
        if (spare_.size() < kSpare) spare_.push_back(std::move(found->second));
        states_.erase(found);
      } else {
        kept++->swap(*storage);
      }
    }
    by_age_.erase(kept, by_age_.end());
  }

  size_t size() const { return by_age_.size(); }

 private:
  [[gnu::noinline]] StorageState& add(const c10::Storage& storage) {
    if (++added_ % kYoung == 0) {
      sweep(2 * (added_ & -added_));
    } else if (storage.nbytes() >= kLarge) {
      sweep(2 * kYoung);
    }
    by_age_.push_back(storage.getWeakStorageImpl());
    if (spare_.empty()) spare_.push_back(std::make_unique<StorageState>());
    auto& added = states_[storage.unsafeGetStorageImpl()] = std::move(spare_.back());
    return spare_.pop_back(), *added;
  }

  // A sweep of a few dozen is cheap. Behind a large storage, a pinned block would
  // keep the heap from shrinking.
  static constexpr size_t kYoung = 32, kLarge = 1 << 18, kSpare = 256;
  ska::flat_hash_map<const c10::StorageImpl*, std::unique_ptr<StorageState>> states_;
  std::vector<std::unique_ptr<StorageState>> spare_;  // the last to be freed is still in the cache
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> by_age_;
  size_t added_ = 0;
};

}  // namespace nandbg
