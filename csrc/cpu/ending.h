// What becomes of a touched row's summed gradient.
#pragma once

#include <limits>

#include "common/random.h"
#include "common/rules.h"
#include "cpu/vec.h"

namespace shardemb::SHARDEMB_ISA {

template <class T, int Vectors>
class RowEnding {
  using S = Sum<T>;
  using V = Vec<S>;

 public:
  RowEnding(const ReduceShard& shard, const ReduceOptions& options)
      : shard_(shard),
        rule_(options, shard),
        ending_(options.ending),
        power_(static_cast<S>(options.power)),
        step_(shard.step ? *shard.step : 0),
        width_(shard.shard.width),
        values_(static_cast<T*>(shard.shard.values)),
        first_(static_cast<S*>(shard.first_state)),
        second_(static_cast<S*>(shard.second_state)) {}

  // Of each row, in the table and its state.
  int64_t bytes_touched() const {
    const int states = ending_ == Ending::Adam ? 2 : ending_ == Ending::Adagrad ? 1 : 0;
    return width_ * (sizeof(T) + states * sizeof(S));
  }

  SHARDEMB_INLINE void prefetch_row(int64_t row) const {
    if (ending_ < Ending::Add && rule_.weight_decay == 0) return;
    prefetch_values<Vectors>(values_ + row * width_, width_);
    if (ending_ == Ending::RowwiseAdagrad) return __builtin_prefetch(first_ + row);
    if (first_) prefetch_values<Vectors>(first_ + row * width_, width_);
    if (second_) prefetch_values<Vectors>(second_ + row * width_, width_);
  }

  // `sum` is the row's sum in whole registers, with zeros past its width. It is overwritten.
  SHARDEMB_INLINE void operator()(int64_t row, int64_t slot, V* sum) const {
    T* const values = values_ + row * width_;
    const auto each = [&](const auto& body) SHARDEMB_INLINE_LAMBDA {
      for_each_vector<S, Vectors>(width_, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
        body(at, count, sum[static_cast<uint64_t>(at) / V::kLanes]);
      });
    };
    const auto update = [&](const auto& rule) SHARDEMB_INLINE_LAMBDA {
      const uint64_t key =
          is_16_bit_float<T> ? row_key(shard_.seed, step_, shard_.shard.first_row + row) : 0;
      each([&](int64_t at, int count, V g) SHARDEMB_INLINE_LAMBDA {
        const V updated = rule(load<S>(values + at, count), g, row * width_ + at, count);
        store(values + at, rounded(updated, key, at), count);
      });
    };
    const auto squares = [&]() SHARDEMB_INLINE_LAMBDA {
      V total{};
      each([&](int64_t, int, V g) SHARDEMB_INLINE_LAMBDA { total = total + g * g; });
      return total.total();
    };

    if (rule_.scale != 1) {
      each([&](int64_t, int, V& g) SHARDEMB_INLINE_LAMBDA { g = g * rule_.scale; });
    }
    if (rule_.weight_decay != 0) {
      each([&](int64_t at, int count, V& g)
               SHARDEMB_INLINE_LAMBDA { g = rule_.decayed(g, load<S>(values + at, count)); });
    }
    switch (ending_) {
      case Ending::Coalesce:
        shard_.out_rows[slot] = shard_.shard.first_row + row;
        return each([&](int64_t at, int count, V g) SHARDEMB_INLINE_LAMBDA {
          store(static_cast<S*>(shard_.out_values) + slot * width_ + at, g, count);
        });
      case Ending::Norms:
        static_cast<S*>(shard_.out_values)[slot] = power_ == 2 ? squares() : norm(each);
        return;
      case Ending::Add:
        return each([&](int64_t at, int count, V g) SHARDEMB_INLINE_LAMBDA {
          store(values + at, load<S>(values + at, count) + g, count);
        });
      case Ending::Sgd:
        return update([&](V value, V g, int64_t, int)
                          SHARDEMB_INLINE_LAMBDA { return rule_.sgd(value, g); });
      case Ending::Adagrad:
        return update([&](V value, V g, int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
          V state = load<S>(first_ + at, count);
          value = rule_.adagrad(value, g, state);
          store(first_ + at, state, count);
          return value;
        });
      case Ending::RowwiseAdagrad: {
        const S whole = shard_.squares ? static_cast<const S*>(shard_.squares)[slot] : squares();
        const S rate = rule_.rowwise_rate(whole, shard_.table_width, first_[row]);
        return update([&](V value, V g, int64_t, int)
                          SHARDEMB_INLINE_LAMBDA { return rule_.rowwise(value, g, rate); });
      }
      case Ending::Adam:
        return update([&](V value, V g, int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
          V mean = load<S>(first_ + at, count), square = load<S>(second_ + at, count);
          value = rule_.adam(value, g, mean, square);
          store(first_ + at, mean, count);
          store(second_ + at, square, count);
          return value;
        });
    }
  }

 private:
  SHARDEMB_INLINE V rounded(V value, [[maybe_unused]] uint64_t key,
                            [[maybe_unused]] int64_t at) const {
    if constexpr (is_16_bit_float<T>) {
      auto lanes = bit_cast<std::array<S, V::kLanes>>(value);
      const auto column = static_cast<uint32_t>(shard_.first_column + at);
#pragma omp simd
      for (int i = 0; i < V::kLanes; ++i) {
        lanes[i] = round_stochastically<T>(lanes[i], random_bits(key, column + i));
      }
      return bit_cast<V>(lanes);
    }
    return value;
  }

  template <class Each>
  SHARDEMB_INLINE S norm(const Each& each) const {
    S total = 0;
    each([&](int64_t, int, V g) SHARDEMB_INLINE_LAMBDA { total = fold(total, g, power_); });
    return total;
  }

  __attribute__((noinline)) static S fold(S total, V gradients, S power) {
    if (power == static_cast<S>(INFINITY)) {
      // As integers, magnitudes keep their order and a NaN is the largest, so this vectorises.
      using Bits = std::conditional_t<sizeof(S) == 4, int32_t, int64_t>;
      Bits largest = bit_cast<Bits>(total);
      for (const Bits bits : bit_cast<std::array<Bits, V::kLanes>>(gradients)) {
        largest = larger(largest, bits & std::numeric_limits<Bits>::max());
      }
      return bit_cast<S>(largest);
    }
    for (int lane = 0; lane < V::kLanes; ++lane)
      total += norm_term<S>(gradients.lanes[lane], power);
    return total;
  }

  const ReduceShard shard_;
  const Rule<S> rule_;
  const Ending ending_;
  const S power_;
  const int64_t step_, width_;
  T* const values_;
  S* const first_;
  S* const second_;
};

}  // namespace shardemb::SHARDEMB_ISA
