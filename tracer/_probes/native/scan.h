// One pass over contiguous numbers. This part does not depend on torch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "wide.h"

namespace nandbg {

// The last four cover the finite elements.
struct Totals {
  uint64_t nan = 0, inf = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  Wide sum = 0, squares = 0;
  bool has_plus_inf = false;

  Totals repeated(uint64_t times) const {
    return {nan * times, inf * times, min, max, sum * times, squares * times, has_plus_inf};
  }

  void merge(const Totals& other) {
    nan += other.nan, inf += other.inf, sum += other.sum, squares += other.squares;
    has_plus_inf |= other.has_plus_inf;
    min = other.min < min ? other.min : min;
    max = other.max > max ? other.max : max;
  }
};

enum class Element { float32, float64, float16, bfloat16 };

void add_elements(Totals& totals, Element element, const void* data, size_t count);

// Uses vectors of at most this many bytes, if the CPU has them. Returns the width now in use.
int limit_vector_width(int bytes);

}  // namespace nandbg
