// Holding a device's outputs for the next batch. tracer/_probes/python/holds.py is the reference.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include "state.h"

namespace nandbg {

inline bool is_deferred(const at::Tensor& tensor) { return state->defers_cpu || !tensor.is_cpu(); }

// A tensor of its own on the same memory. Autograd counts the references to the program's, and the
// program may change its shape.
inline at::Tensor alias_of(
    const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return alias;
}

inline at::Tensor whole_storage(const at::Tensor& tensor) {
  return alias_of(tensor, int64_t(tensor.storage().nbytes() / tensor.element_size()), 1, 0);
}

// Flat if it is solid, and in any case without repeats.
inline at::Tensor to_be_measured(const at::Tensor& tensor, const Span& span) {
  if (span.is_solid) return alias_of(tensor, tensor.numel(), 1, tensor.storage_offset());
  at::DimVector sizes(tensor.sizes());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) sizes[dim] = tensor.stride(dim) ? sizes[dim] : 1;
  return alias_of(tensor, sizes, tensor.strides(), tensor.storage_offset());
}

inline void measure_held() {
  with_python([] { state->python.attr("measure_held")(); });
}

// Returns its slot, and whether the batch is full.
inline std::pair<uint32_t, bool> add_hold(
    const at::Tensor& tensor, bool is_new, bool is_needed, bool may_range) {
  const Span span = span_of(tensor);
  std::optional<c10::Stream> stream;
  if (!tensor.is_cpu())
    stream = c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
  at::Tensor view = to_be_measured(tensor, span);
  const Lock lock(state->mutex);
  Holds& holds = state->holds;
  auto& beside = holds.by_storage[tensor.storage().unsafeGetStorageImpl()];
  for (const uint32_t index : beside) {
    Hold& same = holds.all[index];
    if (span.is_solid && same.span.is_solid && same.span.contains(span) &&
        span.contains(same.span) && same.view.dtype() == view.dtype() && same.stream == stream)
      return same.is_needed |= is_needed, std::pair(same.slot, false);
  }
  const uint32_t slot = state->ring.take_slot() % kSlots;
  holds.bytes += is_new && beside.empty() ? tensor.storage().nbytes() : 0;
  beside.push_back(holds.all.size());
  holds.all.push_back({std::move(view), span, slot, stream, is_needed, may_range});
  return {
      slot, holds.bytes >= state->hold_allowance || holds.all.size() >= kMaxHolds ||
                beside.size() >= kMaxHoldsOfAStorage};
}

// Whether the batch must be measured before this is written.
[[gnu::noinline]] inline bool release_holds(const at::Tensor& tensor, bool is_overwritten) {
  const Span span = span_of(tensor);
  const Lock lock(state->mutex);
  Holds& holds = state->holds;
  const auto found = holds.by_storage.find(tensor.storage().unsafeGetStorageImpl());
  if (found == holds.by_storage.end()) return false;
  auto& beside = found->second;
  for (size_t at = beside.size(); at--;) {
    Hold& held = holds.all[beside[at]];
    if (!held.span.meets(span)) continue;
    if (held.is_needed || !is_overwritten || !span.is_solid || !span.contains(held.span))
      return true;
    held.view.reset(), beside.erase(beside.begin() + at);
  }
  return false;
}

inline py::list take_holds() {
  Holds holds;
  {
    const Lock lock(state->mutex);
    std::swap(holds, state->holds);
  }
  py::list taken;
  for (const Hold& held : holds.all) {
    // FSDP frees a storage under its tensors.
    const bool is_there = held.view.defined() && held.view.storage().nbytes() >= held.span.end;
    taken.append(
        py::make_tuple(
            held.slot, is_there ? held.view : at::Tensor(), held.stream, held.may_range));
  }
  return taken;
}

// Nothing if the tensor cannot be non-finite.
[[gnu::noinline]] inline std::optional<Pending> defer(
    const at::Tensor& tensor, bool is_new, bool is_needed, bool may_range) {
  if (!tensor.is_floating_point() || !tensor.numel()) return std::nullopt;
  const auto [slot, is_full] = add_hold(tensor, is_new, is_needed, may_range);
  if (is_full) measure_held();
  return Pending{slot, false, true, 0, 0, tensor.storage().nbytes()};
}

}  // namespace nandbg
