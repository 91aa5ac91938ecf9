// Statistics that stay on the device until tracer/_deferred reads them in a batch.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/aminmax.h>

#include "state.h"

namespace nandbg {

constexpr int64_t kSlots = 1 << 18, kSlotBytes = 16;

inline bool is_deferred(const at::Tensor& tensor) { return state->defers_cpu || !tensor.is_cpu(); }

// The index into tracer/_deferred/slots.py's DTYPES, or -1.
inline int slot_dtype(at::ScalarType dtype) {
  const at::ScalarType known[] = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
  const auto found = std::find(std::begin(known), std::end(known), dtype);
  return found == std::end(known) ? -1 : found - known;
}

// Queues one aminmax on the current stream. The result says which slot it goes to.
inline Stats defer(const at::Tensor& tensor) {
  const int dtype = slot_dtype(tensor.scalar_type());
  if (dtype < 0 || !tensor.numel()) return {0, 0};
  const auto [number, buffer] = interned(state->buffers, device_key(tensor.device()), [&] {
    const py::object slots = state->python.attr("slots");
    return slots.attr("buffer")(tensor.device()).cast<std::pair<int, at::Tensor>>();
  });
  int64_t slot;
  {
    const Lock lock(state->mutex);
    slot = state->ring.take_slot() % kSlots;
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor typed = buffer.view(tensor.scalar_type());
  const int64_t per_slot = kSlotBytes / tensor.element_size();
  at::Tensor low = typed.select(0, slot * per_slot);
  at::Tensor high = typed.select(0, slot * per_slot + per_slot / 2);
  at::aminmax_out(low, high, tensor);
  return {kUnknownCount, uint32_t(slot), double(dtype), double(number), 0, 0};
}

}  // namespace nandbg
