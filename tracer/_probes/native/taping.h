// Putting ops on the tape. tracer/_probes/python/tape.py does the same, and is the reference.
#pragma once

#include <ATen/ops/index.h>
#include <c10/core/CPUAllocator.h>

#include <bit>

#include "call.h"

namespace nandbg {

using Tensors = c10::SmallVector<const at::Tensor*, 4>;

inline void add_view(Words& words, const at::Tensor& tensor, uint32_t id, int64_t offset) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t* word = words.extend(2 + 2 * sizes.size());
  *word++ = int(Tag::dense) | int(tensor.scalar_type()) << 8 | sizes.size() << 16 |
            tensor.is_conj() << 24 | int64_t{id} << 32;
  *word++ = offset;
  for (size_t i = 0; i < sizes.size(); ++i) word[i] = sizes[i], word[sizes.size() + i] = strides[i];
}

inline bool is_shared(const at::Tensor& tensor) {
  return !storage_of(tensor).resizable() && tensor.is_cpu() && !tensor.requires_grad();
}

inline bool is_tapeable(const at::Tensor& tensor) {
  const auto* sparse = tensor.is_sparse() ? as_sparse(tensor) : nullptr;
  return is_ordinary(sparse ? sparse->values() : tensor);
}

// Writes one op's values into its draft. All of it needs the mutex.
class Taper {
 public:
  explicit Taper(Words& words) : words_(words) {}

  // False if a tape cannot hold it.
  bool add_value(const c10::IValue& value, bool is_read, bool is_picked) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        add_tensor(tensor, [&](const at::Tensor& part) { add_operand(part, is_read, is_picked); });
        return true;
      }
      const auto number = Call::number_in(value);
      return number && add_value(*number, false, false);
    }
    if (value.isInt()) return words_.add(Tag::integer), words_.add(value.toInt()), true;
    if (value.isBool()) return words_.add(Tag::truth, value.toBool()), true;
    if (value.isDouble())
      return words_.add(Tag::real), words_.add(std::bit_cast<int64_t>(value.toDouble())), true;
    if (value.isList()) {
      const auto items = value.toListRef();
      words_.add(Tag::list, items.size());
      const auto add = [&](const c10::IValue& item) { return add_value(item, is_read, is_picked); };
      return std::all_of(items.begin(), items.end(), add);
    }
    if (value.isDevice() || value.isString() || value.isComplexDouble()) {
      words_.add(Tag::other, tape_.kept.others.size());
      return tape_.kept.others.push_back(value), tape_.kept_bytes += sizeof value, true;
    }
    return words_.add(Tag::none), value.isNone() || value.isGenerator() || value.isTensor();
  }

  void add_state(const at::Tensor& random) { add_view(words_, random, copy(random.storage()), 0); }

  // Returns how many tensors it had.
  int add_outputs(const c10::IValue& value, int position, uint32_t first_id) {
    int count = 0;
    Call::for_tensors(value, [&](const at::Tensor& tensor, int item) {
      if (!is_tapeable(tensor)) return;
      int64_t* const head = words_.extend(3);
      head[0] = position, head[1] = item;
      const size_t record = words_.size() - 1;
      add_tensor(tensor, [&](const at::Tensor& part) {
        words_[record] = add_written(part, position >= 0, first_id);
      });
      ++count;
    });
    return count;
  }

  // Then what it writes comes from outside, and the old contents need no copy.
  bool is_better_unseen(const at::Tensor& tensor, bool is_read, bool is_indexed) {
    const TapeMark& mark = state->storages.of(tensor).tape;
    const Held* const held = held_by(mark);
    if (held ? held->is_read : is_known(mark)) return false;
    if (is_shared(tensor)) return is_indexed || !covers_storage(tensor);
    return is_read && int64_t(tensor.nbytes()) > kSmallStorage && !tape_.keeps_whole;
  }

  Held* held_by(const TapeMark& mark) {
    return mark.reel == tape_.reel && mark.held >= 0 ? &tape_.kept.outside[mark.held] : nullptr;
  }

 private:
  template <class AddDense>
  void add_tensor(const at::Tensor& tensor, AddDense add_dense) {
    if (!tensor.is_sparse()) [[likely]]
      return add_dense(tensor);
    const at::SparseTensorImpl& sparse = *as_sparse(tensor);
    words_.add(Tag::sparse, sparse.coalesced());
    add_dense(sparse.indices()), add_dense(sparse.values());
    add_value(tensor.sizes(), false, false);
  }

  void add_operand(const at::Tensor& tensor, bool is_read, bool is_picked) {
    if (is_read && is_shared(tensor) && add_copy(tensor, is_picked)) return;
    TapeMark& mark = state->storages.of(tensor).tape;
    if (!is_known(mark)) [[unlikely]]
      take_in(tensor.storage(), mark, is_read);
    if (mark.held >= 0) tape_.kept.outside[mark.held].is_read |= is_read;
    add_view(words_, tensor, mark.id, tensor.storage_offset());
  }

  [[gnu::noinline]] bool add_copy(const at::Tensor& tensor, bool is_picked) {
    const int64_t item = tensor.element_size();
    int64_t bytes = tensor.numel() ? item : 0;
    for (int64_t dim = 0; bytes && dim < tensor.dim(); ++dim)
      bytes += (tensor.size(dim) - 1) * tensor.stride(dim) * item;
    const int64_t most = is_picked ? kSmallStorage : kMaxSharedCopy;
    // The views of one batch then have the same copy, by which a replay knows the batch.
    const int64_t all = tensor.storage().nbytes();
    const bool is_whole = all <= std::min(most, 2 * bytes);
    const int64_t skipped = is_whole ? tensor.storage_offset() : 0;
    if (is_whole) bytes = all;
    if (bytes > std::min(most, tape_.allowance - tape_.bytes())) return false;
    const char* const start = static_cast<const char*>(tensor.const_data_ptr()) - skipped * item;
    const int64_t lead = uintptr_t(start) % kAlignment / item * item;
    const c10::Storage storage({}, lead + bytes, c10::GetDefaultCPUAllocator());
    char* const data = static_cast<char*>(storage.mutable_data());
    if (bytes) std::memset(data, 0, lead), std::memcpy(data + lead, start, bytes);
    return add_view(words_, tensor, copy(storage), lead / item + skipped), true;
  }

  // Returns its record.
  uint64_t add_written(const at::Tensor& tensor, bool is_result, uint32_t first_id) {
    StorageState& storage = state->storages.of(tensor);
    TapeMark& mark = storage.tape;
    const Held* const held = held_by(mark);
    const bool is_new = held ? !held->is_read && !is_result && covers_storage(tensor)
                             : !is_known(mark) || (is_result && mark.id < first_id);
    if (is_new) mark = {tape_.reel, new_id(storage_of(tensor))};
    add_view(words_, tensor, mark.id, tensor.storage_offset());
    tape_.work += tensor.numel();
    return storage.writer;
  }

  [[gnu::noinline]] void take_in(const c10::Storage& storage, TapeMark& mark, bool is_read) {
    const Held* const before = held_by(mark);
    const int64_t bytes = storage.nbytes();
    const uint32_t id = new_id(storage), family = before ? before->family : id;
    const bool was_read = before && before->is_read;
    const bool is_wanted = bytes <= kSmallStorage || (is_read && !mark.was_outside);
    const bool is_kept = is_wanted && tape_.bytes() + bytes <= tape_.allowance / 2;
    tape_.kept_bytes += sizeof(Held) + (is_kept ? bytes : 0);
    mark = {tape_.reel, id, int32_t(tape_.kept.outside.size()), false, true};
    tape_.kept.outside.push_back(
        {id, family, tape_.kept.undos.size(), storage.getWeakStorageImpl(),
         is_kept ? storage : c10::Storage(), was_read});
  }

  uint32_t copy(const c10::Storage& storage) {
    const uint32_t id = new_id(storage);
    tape_.kept.outside.push_back({id, id, 0, storage.getWeakStorageImpl(), storage});
    tape_.kept_bytes += kCopyOverhead + storage.nbytes();
    return id;
  }

  uint32_t new_id(const c10::Storage& storage) {
    tape_.storages.emplace_back(storage.nbytes(), storage.device());
    return tape_.storages.size() - 1;
  }

  bool is_known(const TapeMark& mark) const { return mark.reel == tape_.reel && !mark.is_stale; }

  static constexpr int64_t kCopyOverhead = 256;  // bytes of the objects around one
  Words& words_;
  Tape& tape_ = state->tape;
};

inline bool writes_little(const Op& op, c10::ArrayRef<c10::IValue> args) {
  if (op.reach == Reach::sparse_rows) return args[1].isTensor() && args[1].toTensor().is_sparse();
  return op.source >= 0 || op.reach != Reach::all;
}

// Copies what an op is about to overwrite, in a storage from outside that has been read.
[[gnu::noinline]] inline void save(
    const at::Tensor& tensor, const Op* op, c10::ArrayRef<c10::IValue> args) {
  Tape& tape = state->tape;
  Undo undo;
  const int64_t bytes = tensor.nbytes();
  const bool is_sparse_write = op && writes_little(*op, args) && bytes > kSmallStorage;
  const bool is_indexed = is_sparse_write && op->is_index_put;
  uint32_t reel;
  {
    const Lock lock(state->mutex);
    Held* const held = Taper(undo.view).held_by(state->storages.of(tensor).tape);
    if (!held || held->is_saved) return;
    const bool is_dear =
        bytes > tape.allowance - tape.bytes() || (is_sparse_write && !tape.keeps_whole);
    if (is_dear && !is_indexed) return void(held->is_spoilt = true);
    held->is_saved = !is_indexed && covers_storage(tensor), reel = tape.reel;
    add_view(undo.view, tensor, held->family, tensor.storage_offset());
  }
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  try {
    if (is_indexed) {
      c10::List<std::optional<at::Tensor>> indices;
      for (const c10::IValue& index : args[1].toListRef()) {
        const bool is_given = index.isTensor() && index.toTensor().defined();
        indices.push_back(is_given ? std::optional(index.toTensor().clone()) : std::nullopt);
      }
      undo.values = at::index(tensor, indices), undo.indices = indices;
    } else {
      undo.values = tensor.clone();
    }
  } catch (const c10::Error&) {  // for wrong indices, as the op will
    return;
  }
  const Lock lock(state->mutex);
  if (reel != tape.reel) return;
  tape.kept_bytes += sizeof undo + undo.values.nbytes();
  tape.kept.undos.push_back(std::move(undo));
}

// The generator that a random op will draw from.
inline at::Generator generator_for(c10::ArrayRef<c10::IValue> args) {
  std::optional<at::Device> named;
  at::Device device = at::kCPU;
  for (const c10::IValue& value : args) {
    if (value.isGenerator()) return value.toGenerator();
    if (value.isDevice()) named = value.toDevice();
    Call::for_tensors(value, [&](const at::Tensor& tensor, int) {
      if (!tensor.is_cpu()) device = tensor.device();
    });
  }
  device = named.value_or(device);
  return at::globalContext().defaultGenerator(device.is_meta() ? at::kCPU : device);
}

// With its device. Nothing if that device's backend does not tell it.
[[gnu::noinline]] inline std::pair<c10::IValue, at::Tensor> random_state_for(
    c10::ArrayRef<c10::IValue> args) try {
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  at::Generator generator = generator_for(args);
  const std::lock_guard<std::mutex> lock(generator.mutex());
  return {generator.device(), generator.get_state()};
} catch (const c10::Error&) {
  return {};
}

[[gnu::noinline]] inline void look_at_the_stretch(
    c10::ArrayRef<c10::IValue> args, bool touches_marked) {
  bool makes_node = false;
  for (const c10::IValue& value : args)
    Call::for_tensors(
        value, [&](const at::Tensor& one, int) { makes_node |= one.requires_grad(); });
  makes_node &= c10::GradMode::is_enabled();
  TapeHoldings freed;
  const Lock lock(state->mutex);
  Tape& tape = state->tape;
  const bool was_open = tape.is_open, is_quiet = !was_open || (tape.may_cut && makes_node);
  if (tape.work > kWorkOfAStretch && is_quiet && !touches_marked && !tape.keeps_whole) {
    freed = tape.restart();
  } else if (tape.bytes() > tape.allowance * (tape.keeps_whole ? 2 : 1)) {
    freed = tape.restart(), tape.is_open = was_open;
  }
}

// `op` is null for a compiled graph, whose second and third arguments are read, or a collective.
inline void begin_taping(
    Draft& draft, const Op* op, c10::ArrayRef<c10::IValue> args, const Tensors& mutated,
    bool is_taped, bool touches_marked) {
  Tape& tape = state->tape;
  const bool is_long = tape.work > kWorkOfAStretch && (!tape.is_open || tape.may_cut);
  if (is_long || tape.bytes() > tape.allowance) [[unlikely]]
    look_at_the_stretch(args, touches_marked);
  at::Tensor random;
  c10::IValue device;
  if (is_taped && (!op || op->draws)) [[unlikely]] {
    std::tie(device, random) = random_state_for(args);
    is_taped = random.defined();
  }
  const uint64_t reads = op ? op->tape_reads : 0b110;
  const bool are_read = !op || (!op->writes.empty() && reads >> op->writes[0] & 1);
  Tensors unsaved;
  {
    const Lock lock(state->mutex);
    draft.words.clear(), draft.words.extend(4);
    Taper taper(draft.words);
    for (const at::Tensor* tensor : mutated)
      is_taped = is_taped && !taper.is_better_unseen(*tensor, are_read, op && op->source >= 0);
    if (is_taped) {
      taper.add_value(device, false, false);
      if (random.defined()) [[unlikely]]
        taper.add_state(random);
      draft.words.add(Tag::list, args.size());
    }
    for (size_t at = 0; is_taped && at < args.size(); ++at)
      is_taped = taper.add_value(args[at], reads >> at & 1, !at && op && op->only_picks);
    for (const at::Tensor* tensor : mutated) {
      const Held* const held = taper.held_by(state->storages.of(*tensor).tape);
      if (held && held->is_read && !held->is_saved) unsaved.push_back(tensor);
    }
    draft.reel = is_taped ? tape.reel : 0, draft.is_begun = true;
  }
  for (const at::Tensor* tensor : unsaved) save(*tensor, op, args);
}

// With the mutex held.
inline void written_unseen(const c10::IValue& value) {
  Call::for_tensors(value, [](const at::Tensor& tensor, int) {
    const auto* sparse = as_sparse(tensor);
    const at::Tensor& dense = sparse ? sparse->values() : tensor;
    if (dense.has_storage()) state->storages.of(dense).tape.is_stale = true;
  });
}

using Written = c10::SmallVector<std::pair<int, const c10::IValue*>, 4>;  // with their positions

inline void end_taping(
    Draft& draft, int number, const Written& written, uint32_t site, bool made_node) {
  draft.is_begun = false;
  const Lock lock(state->mutex);
  Tape& tape = state->tape;
  if (made_node) tape.is_open = true, tape.may_cut = false;
  if (draft.reel != tape.reel) [[unlikely]] {
    for (const auto& [position, value] : written) {
      if (position < 0) written_unseen(*value);
    }
    return;
  }
  Words& words = draft.words;
  words[0] = number, words[1] = site, words[2] = state->step,
  words[3] = c10::GradMode::is_enabled();
  const size_t count_at = words.size();
  const uint32_t first_id = tape.storages.size();
  int count = 0;
  words.add(0);
  for (const auto& [position, value] : written)
    count += Taper(words).add_outputs(*value, position, first_id);
  words[count_at] = count, tape.work += kWorkOfAnOp;
  if (count) tape.words.add(words);
}

inline void begin_taping(Draft& draft, const Call& call, bool are_ordinary, bool touches_marked) {
  const Op& op = *call.op;
  if (op.is_marker || (op.fresh.empty() && op.writes.empty())) return;
  Tensors mutated;
  for (const Argument& one : call.written) {
    if (are_ordinary || one.dense().has_storage()) mutated.push_back(&one.dense());
  }
  begin_taping(draft, &op, call.args, mutated, are_ordinary && op.is_builtin, touches_marked);
}

inline void end_taping(
    Draft& draft, const Call& call, c10::ArrayRef<c10::IValue> results, bool made_node) {
  const Op& op = *call.op;
  Written written;
  for (const int position : op.fresh) written.emplace_back(position, &results.at(position));
  if (op.writes_if < 0 || call.args[op.writes_if].toBool()) {
    for (const int position : op.writes) written.emplace_back(~position, &call.args[position]);
  }
  end_taping(draft, op.number, written, call.site.id, made_node);
}

inline void tape_exchange(const std::vector<at::Tensor>& tensors) {
  Draft draft;
  Tensors mutated;
  for (const at::Tensor& tensor : tensors) mutated.push_back(&tensor);
  begin_taping(draft, nullptr, {}, mutated, false, true);
  const c10::IValue all = tensors;
  end_taping(draft, -1, {{-1, &all}}, 0, false);
}

}  // namespace nandbg
