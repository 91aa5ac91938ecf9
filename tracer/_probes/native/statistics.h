// A CPU tensor's statistics, as tracer/_measure/stats.py defines them.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <cstring>
#include <mutex>

#include "scan.h"
#include "state.h"

namespace nandbg {

constexpr int64_t kParallelGrain = 1 << 17;  // elements: less is not worth waking a thread for
constexpr int64_t kGathered = 2048;          // elements: the buffer stays in the first-level cache

// Calls `add(buffer, size)` on strided elements, converted and packed a part at a time.
template <class From, class To, class Convert>
void add_converted(
    Totals& totals, Element as, const char* data, int64_t stride, int64_t count, Convert convert) {
  To buffer[kGathered];
  for (int64_t start = 0; start < count; start += kGathered) {
    const int64_t size = std::min(kGathered, count - start);
    const auto* from = reinterpret_cast<const From*>(data + start * stride);
    if (const int64_t step = stride / int64_t{sizeof(From)}; step == 1) {
      for (int64_t i = 0; i < size; ++i) buffer[i] = convert(from[i]);
    } else {
      for (int64_t i = 0; i < size; ++i) buffer[i] = convert(from[i * step]);
    }
    add_elements(totals, as, buffer, size);
  }
}

template <class T>
void add_floats(Totals& totals, Element as, const char* data, int64_t stride, int64_t count) {
  if (stride == sizeof(T)) [[likely]]
    return add_elements(totals, as, data, count);
  add_converted<T, T>(totals, as, data, stride, count, [](T x) { return x; });
}

template <class T, class To = double>
void add_widened(Totals& totals, const char* data, int64_t stride, int64_t count) {
  const Element as = sizeof(To) == 4 ? Element::float32 : Element::float64;
  add_converted<T, To>(totals, as, data, stride, count, [](T x) { return To(x); });
}

template <class T>
void add_magnitudes(Totals& totals, const char* data, int64_t stride, int64_t count) {
  const auto magnitude = [](c10::complex<T> z) {
    const double real = z.real(), imaginary = z.imag();
    return real != real || imaginary != imaginary ? NAN : std::hypot(real, imaginary);
  };
  add_converted<c10::complex<T>, double>(totals, Element::float64, data, stride, count, magnitude);
}

using AddRow = void (*)(Totals&, const char*, int64_t, int64_t);

template <class T, Element as>
void add_row(Totals& totals, const char* data, int64_t stride, int64_t count) {
  add_floats<T>(totals, as, data, stride, count);
}

// Null for the dtypes that are left to Python.
inline AddRow row_adder(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat: return add_row<float, Element::float32>;
    case at::kDouble: return add_row<double, Element::float64>;
    case at::kHalf: return add_row<uint16_t, Element::float16>;
    case at::kBFloat16: return add_row<uint16_t, Element::bfloat16>;
    case at::kComplexFloat: return add_magnitudes<float>;
    case at::kComplexDouble: return add_magnitudes<double>;
    case at::kBool:
    case at::kByte: return add_widened<uint8_t, float>;
    case at::kChar: return add_widened<int8_t, float>;
    case at::kShort: return add_widened<int16_t, float>;
    case at::kInt: return add_widened<int32_t>;
    case at::kLong: return add_widened<int64_t>;
    default: return nullptr;
  }
}

inline bool can_be_non_finite(const at::Tensor& tensor) {
  return at::isFloatingType(tensor.scalar_type()) || at::isComplexType(tensor.scalar_type());
}

[[gnu::noinline]] inline Totals totals_by_rows(const at::Tensor& tensor, AddRow add) {
  Totals totals;
  // The iterator merges dimensions, and shares the rows among torch's own threads.
  std::mutex merging;
  const auto add_rows = [&](char** data, const int64_t* strides, int64_t length, int64_t rows) {
    Totals part;
    for (int64_t row = 0; row < rows; ++row)
      add(part, data[0] + row * strides[1], strides[0], length);
    const std::lock_guard<std::mutex> lock(merging);
    totals.merge(part);
  };
  auto iterator = at::TensorIteratorConfig().add_const_input(tensor).build();
  iterator.for_each(at::TensorIteratorBase::loop2d_t(add_rows), kParallelGrain);
  return totals;
}

inline Totals totals_of(const at::Tensor& tensor, AddRow add) {
  // An error turns tracing off, where reading a device's memory would kill the process.
  TORCH_CHECK(tensor.is_cpu(), "a tensor on ", tensor.device(), " was scanned on the host");
  const int64_t count = tensor.numel();
  const bool is_for_one_thread = count < 2 * kParallelGrain || at::get_num_threads() == 1;
  if (!is_for_one_thread || !tensor.is_non_overlapping_and_dense()) [[unlikely]]
    return totals_by_rows(tensor, add);
  Totals totals;
  add(totals, static_cast<const char*>(tensor.const_data_ptr()), tensor.element_size(), count);
  return totals;
}

// Without the repeats of an expanded view.
[[gnu::noinline]] inline at::Tensor distinct_elements(const at::Tensor& tensor) {
  at::DimVector sizes(tensor.sizes());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) sizes[dim] = tensor.stride(dim) ? sizes[dim] : 1;
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  return tensor.as_strided(sizes, tensor.strides());
}

[[gnu::noinline]] inline Stats scan(const at::Tensor& tensor, bool* has_plus_inf = nullptr) {
  const int64_t count = tensor.numel();
  if (count == 0 || (count > kMaxIntegers && !can_be_non_finite(tensor))) return {0, 0};
  if (count == 1 && tensor.scalar_type() == at::kFloat && tensor.is_cpu()) {  // as many outputs are
    const double x = *static_cast<const float*>(tensor.const_data_ptr());
    if (std::isfinite(x)) return {0, 0, x, x, x, std::abs(x)};
  }
  const AddRow add = row_adder(tensor.scalar_type());
  const auto strides = tensor.strides();
  Totals totals;
  if (count > kGathered && std::count(strides.begin(), strides.end(), 0)) [[unlikely]] {
    const at::Tensor distinct = distinct_elements(tensor);
    totals = totals_of(distinct, add).repeated(count / distinct.numel());
  } else {
    totals = totals_of(tensor, add);
  }
  if (has_plus_inf) *has_plus_inf = totals.has_plus_inf;
  const auto counted = [](uint64_t n) {
    return uint32_t(std::min<uint64_t>(n, kUnknownCount - 1));
  };
  Stats stats{counted(totals.nan), counted(totals.inf)};
  if (const int64_t finite = count - totals.nan - totals.inf) {
    stats.min = totals.min, stats.max = totals.max;
    stats.mean = double(totals.sum / finite), stats.norm = root_of(totals.squares);
  }
  return stats;
}

// From the last write's record, if that was of the whole storage and is no older than `since`.
// NumPy can write unseen to a storage that it shares.
inline Stats known_stats(const at::Tensor& tensor, const uint64_t& since) {
  if (!covers_storage(tensor) || !storage_of(tensor).resizable()) return {};
  const Lock lock(state->mutex);
  const StorageState& storage = state->storages.of(tensor);
  return storage.writer >= since ? storage.stats : Stats{};
}

inline Stats stats_now(const at::Tensor& tensor) {
  const Stats known = known_stats(tensor, state->watched_since);
  return known.is_scanned() ? known : scan(tensor);
}

// A record with the statistics of an output, or with the place where they will be.
struct Measured {
  Record record;
  bool has_plus_inf = false;
};

}  // namespace nandbg
