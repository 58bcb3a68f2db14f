#include "compiler/frontend/Syntax.h"

namespace treadle::frontend {

std::string_view preludeText() {
  return R"(
fn clamp(x, low, high) { return min(max(x, low), high) }
fn mix(a, b, t) { return a * (1 - t) + b * t }
fn sigmoid(x) { return 1 / (1 + exp(-x)) }
fn softcap(x, cap) { return cap * tanh(x / cap) }
fn quantize(x, step) { return x / step }
fn rmsnorm(x, gain = 1, eps = 1e-6) { return x * rsqrt(row_mean(x * x) + eps) * gain }

fn alibi_slope(head, heads) {
  let n = 1 << i32(log2(heads + 0.5))
  return exp2(select(head < n, -8 * (head + 1), -4 * (2 * (head - n) + 1)) / n)
}

fn llama3_frequency(f, factor, low, high, context) {
  return mix(f / factor, f, clamp((context * f / tau - low) / (high - low), 0, 1))
}

fn ntk_theta(theta, dim, factor, context, length) {
  return theta * (factor * max(length, context) / context - (factor - 1)) ** (dim / (dim - 2))
}

fn yarn_frequency(pair, dim, theta, factor, context, beta_fast = 32, beta_slow = 1,
                  truncate = true) {
  # The pairs that turn beta_fast and beta_slow times over the original context.
  let fast = dim * log(context / (beta_fast * tau)) / (2 * log(theta))
  let slow = dim * log(context / (beta_slow * tau)) / (2 * log(theta))
  let low = max(select(truncate, floor(fast), fast), 0)
  let high = min(select(truncate, ceil(slow), slow), dim - 1)
  let f = theta ** (-2 * pair / dim)
  return mix(f, f / factor, clamp((pair - low) / select(high == low, 0.001, high - low), 0, 1))
}

fn yarn_gain(factor, mscale = 1) { return select(factor <= 1, 1, 1 + 0.1 * mscale * log(factor)) }

fn longrope_gain(factor, context) {
  return select(factor <= 1, 1, sqrt(1 + log(factor) / log(context)))
}
)";
}

} // namespace treadle::frontend
