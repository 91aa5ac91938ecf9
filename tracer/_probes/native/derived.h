// Statistics that follow from an operand's, so that a large output need not be scanned.
//
// A kernel from outside torch may have changed the operand since its own were taken. So this is
// done only where torch alone has run meanwhile: in the update of one of its own optimizers, where
// three ops in seven are like that, and among its own nodes in backward, which copy much.
#pragma once

#include "call.h"

namespace nandbg {

constexpr int64_t kWorthDeriving = 4096;  // elements
constexpr float kFarFromOverflow = 1e37f;

[[gnu::noinline]] inline std::optional<Stats> by_a_number(
    const Call& call, const at::Tensor& output) {
  const auto number = Call::number_in(call.args[1]);
  const at::Tensor& operand = call.args[0].toTensor();
  const bool is_plain =
      call.args.size() == 2 || (call.args[2].isInt() && call.args[2].toInt() == 1);
  if (!number || !is_plain || operand.scalar_type() != at::kFloat || call.has_sparse)
    return std::nullopt;
  const Stats before = known_stats(operand, state->watched_since);
  const float x = number->toDouble(), low = before.min, high = before.max;
  if (!before.is_scanned() || before.is_non_finite() || !(x > 0)) return std::nullopt;
  Stats after{0, 0};
  if (call.op->scaling == Scaling::plus) {
    if (low < 0) return std::nullopt;  // the norm would cancel
    const double count = output.numel(), gain = count * x * (2 * before.mean + x);
    after = {0, 0, low + x, high + x, before.mean + x, std::sqrt(before.norm * before.norm + gain)};
  } else if (call.op->scaling == Scaling::times) {
    after = {0, 0, low * x, high * x, before.mean * x, before.norm * x};
  } else {
    after = {0, 0, low / x, high / x, before.mean / x, before.norm / x};
  }
  const bool is_safe = after.min > -kFarFromOverflow && after.max < kFarFromOverflow;
  return is_safe ? std::optional(after) : std::nullopt;
}

inline std::optional<Stats> of_a_copy(const Call& call, const at::Tensor& output, uint64_t since) {
  const at::Tensor& operand = call.args[0].toTensor();
  if (!since || call.has_sparse || operand.scalar_type() != output.scalar_type())
    return std::nullopt;
  Stats stats = known_stats(operand, since);
  if (!stats.is_scanned() || stats.is_non_finite() || !operand.numel()) return std::nullopt;
  if (operand.numel() < output.numel()) {
    stats.min = std::min(stats.min, 0.0), stats.max = std::max(stats.max, 0.0);
    stats.mean *= double(operand.numel()) / output.numel();
  }
  return stats;
}

// Only ever of a finite tensor. Since the record `in_torch_since`, if any, only torch's nodes ran.
inline std::optional<Stats> derived(
    const Call& call, const Argument& output, uint64_t in_torch_since) {
  const at::Tensor& tensor = output.dense();
  if (tensor.numel() < kWorthDeriving || !tensor.is_floating_point()) return std::nullopt;
  if (call.op->scaling == Scaling::copy) return of_a_copy(call, tensor, in_torch_since);
  if (!state->is_updating || tensor.scalar_type() != at::kFloat) return std::nullopt;
  if (call.op->scaling != Scaling::none) return by_a_number(call, tensor);
  if (output.position >= 0 || !call.has_sparse) return std::nullopt;
  // A new sparse tensor may only wrap values that were there.
  const Stats known = known_stats(tensor, state->trusted_since);
  return known.is_scanned() && !known.is_non_finite() ? std::optional(known) : std::nullopt;
}

}  // namespace nandbg
