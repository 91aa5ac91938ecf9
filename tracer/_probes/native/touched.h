// The part of a large tensor that an op writes, as in tracer/_torch/touched.py.
#pragma once

#include <ATen/ops/_unique.h>

#include "call.h"

namespace nandbg {

// A copy of it as it is now. Undefined if that is much of the tensor, or the indices are wrong.
[[gnu::noinline]] inline at::Tensor touched_part(const Call& call) try {
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  const at::Tensor& whole = call.args[0].toTensor();
  const auto along = [&](int64_t dim, const at::Tensor& index) {
    const bool is_little = 2 * index.numel() <= whole.size(dim);
    return is_little ? whole.index_select(dim, index) : at::Tensor();
  };
  const auto wrapped = [&](int64_t dim, int position) {
    return along(dim, call.args[position].toTensor().reshape(-1).remainder(whole.size(dim)));
  };
  switch (call.op->reach) {
    case Reach::sparse_rows: {
      const auto* sparse = as_sparse(call.args[1].toTensor());
      if (!sparse || sparse->sparse_dim() != 1) return {};
      const at::Tensor rows = sparse->indices().select(0, 0);
      const int64_t *first = rows.const_data_ptr<int64_t>(), *end = first + rows.numel();
      const bool are_distinct =
          sparse->coalesced() ||
          (rows.is_contiguous() && std::adjacent_find(first, end, std::greater_equal()) == end);
      return along(0, are_distinct ? rows : std::get<0>(at::_unique(rows, false)));
    }
    case Reach::rows: return wrapped(0, 1);
    case Reach::slices: return wrapped(call.args[1].toInt(), 2);
    default: return whole.gather(call.args[1].toInt(), call.args[2].toTensor());
  }
} catch (const c10::Error&) {
  return {};
}

}  // namespace nandbg
