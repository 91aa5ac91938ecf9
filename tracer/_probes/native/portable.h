// What GCC and Clang have built in, and its equivalent for MSVC. NANDBG_PORTABLE takes the second.
#pragma once

#include <atomic>
#include <cstdint>

#if defined(__GNUC__) && !defined(NANDBG_PORTABLE)
#define NANDBG_GNU
#endif

#ifdef NANDBG_GNU

#define NANDBG_PREFETCH __builtin_prefetch
#define NANDBG_STORE(word, value, order) __atomic_store_n(&(word), value, int(order))

#else

#define NANDBG_PREFETCH(...) void()
#define NANDBG_STORE(word, value, order) std::atomic_ref(word).store(value, order)

#endif

namespace nandbg {

// The two halves of the 128-bit product, combined.
inline uint64_t folded_product(uint64_t a, uint64_t b) {
#ifdef NANDBG_GNU
  const __uint128_t product = __uint128_t(a) * b;
  return uint64_t(product) ^ uint64_t(product >> 64);
#else
  const uint64_t a_low = uint32_t(a), a_high = a >> 32, b_low = uint32_t(b), b_high = b >> 32;
  const uint64_t first = a_high * b_low + (a_low * b_low >> 32);
  const uint64_t second = a_low * b_high + uint32_t(first);
  return a * b ^ (a_high * b_high + (first >> 32) + (second >> 32));
#endif
}

}  // namespace nandbg
