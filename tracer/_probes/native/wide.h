// A number with more range than a double, since a double's square does not fit in one.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace nandbg {

#if LDBL_MAX_EXP > DBL_MAX_EXP && !defined(NANDBG_PORTABLE)

using Wide = long double;

inline double root_of(Wide square) { return std::sqrt(std::max(square, 0.0L)); }

#else

// On Apple silicon and under MSVC, a long double is only a double.
class Wide {
 public:
  Wide(double value, int exponent = 0) {
    fraction_ = std::frexp(value, &exponent_);
    exponent_ = value == 0 ? kExponentOfZero : exponent_ + exponent;
  }

  explicit operator double() const { return at(0); }

  Wide& operator+=(Wide other) {
    const int exponent = std::max(exponent_, other.exponent_);
    return *this = {at(exponent) + other.at(exponent), exponent};
  }

  friend Wide operator*(Wide a, Wide b) {
    return {a.fraction_ * b.fraction_, a.exponent_ + b.exponent_};
  }

  friend Wide operator/(Wide a, Wide b) {
    return {a.fraction_ / b.fraction_, a.exponent_ - b.exponent_};
  }

  friend double root_of(Wide square) {
    const int half = square.exponent_ / 2;
    return std::ldexp(std::sqrt(std::max(square.at(2 * half), 0.0)), half);
  }

 private:
  static constexpr int kExponentOfZero = -(1 << 20);  // below that of any other number

  // In units of this power of two.
  double at(int exponent) const { return std::ldexp(fraction_, exponent_ - exponent); }

  double fraction_;
  int exponent_;
};

#endif

}  // namespace nandbg
