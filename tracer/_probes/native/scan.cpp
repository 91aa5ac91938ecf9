// The same kernel is compiled for each vector width, and the CPU picks one at run time.
#include "scan.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "portable.h"

#ifdef NANDBG_GNU
#define ALWAYS_INLINE __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")
#else
#define ALWAYS_INLINE
#define UNROLLED
#endif
#define INLINE inline ALWAYS_INLINE

namespace nandbg {
namespace {

constexpr size_t kBlock = 4096;  // elements: a block that is read again is still in the L1 cache
constexpr size_t kBlocksInARun = 16;  // that are read forwards, as the prefetcher expects
constexpr size_t kAhead = 2048;       // bytes
constexpr double kInf = std::numeric_limits<double>::infinity();

template <class T, int Bytes>
struct VectorOf {
#ifdef NANDBG_GNU
  typedef T type __attribute__((vector_size(Bytes), aligned(alignof(T)), may_alias));
#else
  using type = T;  // one lane, whatever the width
#endif
};

template <class T>
void add_one_by_one(Totals& totals, const T* data, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const double x = data[i];
    if (std::isfinite(x)) {
      totals.merge({0, 0, x, x, x, Wide(x) * x});
    } else {
      ++(std::isnan(x) ? totals.nan : totals.inf);
      totals.has_plus_inf |= x == kInf;
    }
  }
}

// Halves a vector until one lane is left. `Fold` is 0 for the sum, -1 for min and +1 for max.
template <int Fold, class T, int Bytes>
INLINE T folded(const typename VectorOf<T, Bytes>::type& vector) {
  if constexpr (!requires { vector[0]; }) {
    return vector;
  } else if constexpr (Bytes == sizeof(T)) {
    return vector[0];
  } else {
    typename VectorOf<T, Bytes / 2>::type a, b;
    std::memcpy(&a, &vector, Bytes / 2);
    std::memcpy(&b, reinterpret_cast<const char*>(&vector) + Bytes / 2, Bytes / 2);
    a = Fold == 0 ? a + b : Fold < 0 ? (a < b ? a : b) : (a > b ? a : b);
    return folded<Fold, T, Bytes / 2>(a);
  }
}

// What the blocks so far suggest for the next.
template <class T>
struct Guess {
  T scale;  // squares are taken of x * scale
  bool is_mixed = false;
};

// Adds a block in the elements' own precision. Unless it is `Mixed`, they must all be finite.
// Returns false, having added nothing, if one is not or a sum left the range where it is exact.
template <class T, int Bytes, bool Mixed>
INLINE bool add_at_once(Totals& totals, const T* data, size_t count, Guess<T>& guess) {
  using V = typename VectorOf<T, Bytes>::type;
  constexpr size_t lanes = sizeof(V) / sizeof(T), ways = Mixed ? 2 : 4;
  const T scale = guess.scale;
  const V zero = {}, one = zero + 1, inf = zero + T(kInf);
  V low[ways], high[ways], sum[ways] = {}, squares[ways] = {};
  V finite = {}, infinite = {}, highest = -inf;
  for (size_t w = 0; w < ways; ++w) low[w] = inf, high[w] = -inf;
  const auto add = [&](size_t w, const T* at) ALWAYS_INLINE {
    NANDBG_PREFETCH(reinterpret_cast<const char*>(at) + kAhead);
    V x = *reinterpret_cast<const V*>(at), for_low = x, for_high = x;
    if constexpr (Mixed) {
      const V size = x < zero ? -x : x;
      highest = x > highest ? x : highest;
      finite += size < inf ? one : zero, infinite += size == inf ? one : zero;
      for_low = size < inf ? x : inf, for_high = size < inf ? x : -inf, x = size < inf ? x : zero;
    }
    const V scaled = x * scale;
    low[w] = low[w] < for_low ? low[w] : for_low, high[w] = high[w] > for_high ? high[w] : for_high;
    sum[w] += x, squares[w] += scaled * scaled;
  };
  size_t i = 0;
  for (; i + ways * lanes <= count; i += ways * lanes) {
    UNROLLED for (size_t w = 0; w < ways; ++w) add(w, data + i + w * lanes);
  }
  for (; i + lanes <= count; i += lanes) add(0, data + i);
  UNROLLED for (size_t w = 1; w < ways; ++w) {
    low[0] = low[0] < low[w] ? low[0] : low[w], high[0] = high[0] > high[w] ? high[0] : high[w];
    sum[0] += sum[w], squares[0] += squares[w];
  }
  T min = folded<-1, T, Bytes>(low[0]), max = folded<+1, T, Bytes>(high[0]);
  T total = folded<0, T, Bytes>(sum[0]), total_squares = folded<0, T, Bytes>(squares[0]);
  Totals found;
  if constexpr (Mixed) {
    found.inf = folded<0, T, Bytes>(infinite);
    found.nan = i - found.inf - uint64_t(folded<0, T, Bytes>(finite));
    found.has_plus_inf = folded<+1, T, Bytes>(highest) == kInf;
    add_one_by_one(found, data + i, count - i);
  } else {
    for (; i < count; ++i) {
      min = std::min(min, data[i]), max = std::max(max, data[i]);
      total += data[i], total_squares += (data[i] * scale) * (data[i] * scale);
    }
  }
  if (!std::isfinite(total)) return guess.is_mixed = true, false;
  const T largest = std::max(-min, max);
  if (largest > 0 && !(largest * scale > T(1e-12) && largest * scale < T(1e15))) {
    guess.scale = std::min(1 / largest, std::numeric_limits<T>::max());
    return false;
  }
  totals.merge({0, 0, min, max, total, total_squares / (Wide(scale) * scale)});
  if constexpr (Mixed) totals.merge(found), guess.is_mixed = found.nan + found.inf;
  return true;
}

template <class T, int Bytes>
INLINE void add_block(Totals& totals, const T* data, size_t count, Guess<T>& guess) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    const bool is_added = guess.is_mixed ? add_at_once<T, Bytes, true>(totals, data, count, guess)
                                         : add_at_once<T, Bytes, false>(totals, data, count, guess);
    if (is_added) return;
  }
  add_one_by_one(totals, data, count);
}

INLINE float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

INLINE float from_half(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff, bias = magnitude >= 0x7c00 ? 224 : 112;
  const float normal = from_bits((magnitude << 13) + (bias << 23));
  const float value = magnitude < 0x400 ? static_cast<int32_t>(magnitude) * 0x1p-24f : normal;
  return half & 0x8000 ? -value : value;
}

template <int Bytes>
INLINE void add_with_width(Totals& totals, Element element, const void* data, size_t count) {
  // Adam's second moments are tiny, and squaring into the denormal range is slow.
  Guess<float> guess{0x1p16f};
  Guess<double> wide_guess{1};
  float widened[kBlock];
  // From the end, which the op has just written, to the start, which the next op will read.
  const size_t blocks = (count + kBlock - 1) / kBlock;
  for (size_t done = 0; done < blocks; ++done) {
    const size_t end = blocks - done / kBlocksInARun * kBlocksInARun;
    const size_t start = (end - std::min(end, kBlocksInARun) + done % kBlocksInARun) * kBlock;
    const size_t size = std::min(kBlock, count - start);
    if (element == Element::float64) {
      add_block<double, Bytes>(totals, static_cast<const double*>(data) + start, size, wide_guess);
      continue;
    }
    const float* block = widened;
    const uint16_t* narrow = static_cast<const uint16_t*>(data) + start;
    if (element == Element::float16) {
      for (size_t i = 0; i < size; ++i) widened[i] = from_half(narrow[i]);
    } else if (element == Element::bfloat16) {
      for (size_t i = 0; i < size; ++i) widened[i] = from_bits(uint32_t{narrow[i]} << 16);
    } else {
      block = static_cast<const float*>(data) + start;
    }
    add_block<float, Bytes>(totals, block, size, guess);
  }
}

using Kernel = void (*)(Totals&, Element, const void*, size_t);

void add_portably(Totals& totals, Element element, const void* data, size_t count) {
  add_with_width<16>(totals, element, data, count);
}

#if defined(NANDBG_GNU) && defined(__x86_64__)
__attribute__((target("avx2,fma"))) void add_with_avx2(
    Totals& totals, Element element, const void* data, size_t count) {
  add_with_width<32>(totals, element, data, count);
}

__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))) void add_with_avx512(
    Totals& totals, Element element, const void* data, size_t count) {
  add_with_width<64>(totals, element, data, count);
}
#endif

Kernel kernel = add_portably;

}  // namespace

void add_elements(Totals& totals, Element element, const void* data, size_t count) {
  kernel(totals, element, data, count);
}

int limit_vector_width([[maybe_unused]] int bytes) {
#if defined(NANDBG_GNU) && defined(__x86_64__)
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (bytes >= 64 && has_avx512) return kernel = add_with_avx512, 64;
  if (bytes >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return kernel = add_with_avx2, 32;
  }
#endif
  return kernel = add_portably, 16;
}

}  // namespace nandbg
