// The optimizers' maths. S is float or double; V is S on the GPU, and a vector of S on the CPU.
#pragma once

#include "common/reduce.h"

namespace shardemb {

SHARDEMB_INLINE float root(float x) { return sqrtf(x); }
SHARDEMB_INLINE double root(double x) { return sqrt(x); }
SHARDEMB_INLINE float one_minus_exp(float x) { return -expm1f(x); }
SHARDEMB_INLINE double one_minus_exp(double x) { return -expm1(x); }

template <class S, class = std::enable_if_t<std::is_floating_point_v<S>>>
SHARDEMB_INLINE S replace_zero(S x, S with) {
  return x == 0 ? with : x;
}

template <class S, class = std::enable_if_t<std::is_floating_point_v<S>>>
SHARDEMB_INLINE S limited(S x, S bound) {
  return clamped(x, -bound, bound);
}

template <class S>
struct Rule {
  S scale, weight_decay, lr, eps, rate1, rate2, initial_sum, l1, l2;

  SHARDEMB_INLINE Rule(const ReduceOptions& options, const ReduceShard& shard)
      : scale(static_cast<S>(shard.scale)),
        weight_decay(static_cast<S>(options.weight_decay)),
        lr(static_cast<S>(options.lr_on_device ? options.lr_on_device[0] : options.lr)),
        eps(static_cast<S>(options.eps)),
        rate1(static_cast<S>(1 - options.beta1)),
        rate2(static_cast<S>(1 - options.beta2)),
        initial_sum(static_cast<S>(options.initial_sum)),
        l1(static_cast<S>(options.l1)),
        l2(static_cast<S>(options.l2)) {
    if (options.epilogue == Epilogue::Ftrl && lr != 0) lr = 1 / lr;
    if (options.epilogue == Epilogue::Adam || options.epilogue == Epilogue::RowwiseAdam) {
      const double step = static_cast<double>(shard.step);
      lr *= root(one_minus_exp(static_cast<S>(step * options.log_beta2))) /
            one_minus_exp(static_cast<S>(step * options.log_beta1));
    }
  }

  // Only where weight_decay is not 0: otherwise the values need not be read, and may be infinite.
  template <class V>
  SHARDEMB_INLINE V decayed(V gradient, V value) const {
    return gradient + value * weight_decay;
  }

  template <class V>
  SHARDEMB_INLINE V sgd(V value, V gradient) const {
    return value - gradient * lr;
  }

  // A sum of 0 has not been started. So all new state can be zeros, as that of a new key is.
  template <class V>
  SHARDEMB_INLINE V adagrad(V value, V gradient, V& sum) const {
    sum = replace_zero(sum, initial_sum) + gradient * gradient;
    return value - gradient / (root(sum) + eps) * lr;
  }

  template <class V>
  SHARDEMB_INLINE V averaged(V mean, V gradient) const {
    return mean + (gradient - mean) * rate1;
  }

  template <class V>
  SHARDEMB_INLINE V adam(V value, V gradient, V& mean, V& square) const {
    mean = averaged(mean, gradient);
    square = square + (gradient * gradient - square) * rate2;
    return value - mean / (root(square) + eps) * lr;
  }

  // Here `lr` holds the rate's inverse, and `eps` is FTRL's beta. A rate of 0 changes nothing.
  template <class V>
  SHARDEMB_INLINE V ftrl(V value, V gradient, V& z, V& n) const {
    if (lr == 0) return value;
    const V before = root(n);
    n = n + gradient * gradient;
    const V after = root(n);
    z = z + (gradient - (after - before) * lr * value);
    return (limited(z, l1) - z) / replace_zero((after + eps) * lr + l2, S{1});
  }

  // Advances a row's state, and returns the rate for `rowwise`.
  SHARDEMB_INLINE S rowwise_rate(bool is_adam, S squares, int32_t table_width, S& state) const {
    const S mean = squares / static_cast<S>(table_width);
    state = is_adam ? state + (mean - state) * rate2 : replace_zero(state, initial_sum) + mean;
    return lr / (root(state) + eps);
  }

  // The direction is Adagrad's gradient, or Adam's mean.
  template <class V>
  SHARDEMB_INLINE static V rowwise(V value, V direction, S rate) {
    return value - direction * rate;
  }
};

// Epilogue::Norms folds a row with these two. A NaN survives both.
template <class S>
SHARDEMB_INLINE S norm_term(S gradient, S power) {
  const S magnitude = gradient < 0 ? -gradient : gradient;
  if (power == 2) return magnitude * magnitude;
  if (power == 1 || power == static_cast<S>(INFINITY)) return magnitude;
  if constexpr (std::is_same_v<S, float>) {
    return powf(magnitude, power);
  } else {
    return pow(magnitude, power);
  }
}

// What Epilogue::Renorm multiplies a row by, as torch's max_norm does.
template <class S>
SHARDEMB_INLINE S renorm_factor(S folded, S power, S limit) {
  const bool plain = power == 1 || power == static_cast<S>(INFINITY);
  const S norm = plain ? folded : power == 2 ? root(folded) : norm_term<S>(folded, 1 / power);
  return norm > limit ? limit / (norm + static_cast<S>(1e-7)) : 1;
}

template <class S>
SHARDEMB_INLINE S norm_join(S a, S b, S power) {
  if (power != static_cast<S>(INFINITY)) return a + b;
  return a > b || a != a ? a : b;
}

}  // namespace shardemb
