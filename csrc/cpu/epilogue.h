// What becomes of a touched row's summed gradient.
#pragma once

#include <algorithm>
#include <limits>

#include "common/rules.h"
#include "cpu/vec.h"

namespace shardemb::SHARDEMB_ISA {

constexpr int kMostRowsEnded = 64;

// Rounds an updated row of a 16-bit table stochastically, and leaves any other as it is.
template <class T>
class Rounding {
  using V = Vec<Sum<T>>;

 public:
  SHARDEMB_INLINE Rounding(const ReduceShard& shard, uint32_t row)
      : key_(is_16_bit_float<T> ? shard.noise_key(row) : 0), first_column_(shard.first_column) {}

  SHARDEMB_INLINE V operator()(V value, [[maybe_unused]] int64_t at) const {
    if constexpr (is_16_bit_float<T>) {
      auto lanes = bit_cast<std::array<float, V::kLanes>>(value);
      const auto column = static_cast<uint32_t>(first_column_ + at);
#pragma omp simd
      for (int i = 0; i < V::kLanes; ++i) {
        lanes[i] = round_stochastically<T>(lanes[i], random_bits(key_, column + i));
      }
      return bit_cast<V>(lanes);
    }
    return value;
  }

 private:
  uint64_t key_;
  int32_t first_column_;
};

template <class T, int Vectors>
class RowEpilogue {
  using S = Sum<T>;
  using V = Vec<S>;

 public:
  RowEpilogue(const ReduceShard& shard, const ReduceOptions& options)
      : shard_(shard),
        rule_(options, shard),
        epilogue_(options.epilogue),
        is_rowwise_(is_rowwise(epilogue_)),
        power_(static_cast<S>(options.power)),
        limit_(static_cast<S>(options.limit)),
        width_(shard.shard.width),
        values_(static_cast<T*>(shard.shard.values)),
        first_(static_cast<S*>(shard.first_state)),
        second_(static_cast<S*>(shard.second_state)) {}

  // Of each row, in the table and its state.
  int64_t bytes_touched() const {
    const int states = is_elementwise(epilogue_) + has_second_state(epilogue_);
    return width_ * (sizeof(T) + states * sizeof(S));
  }

  SHARDEMB_INLINE void prefetch_row(int64_t row) const {
    if (epilogue_ < Epilogue::Add && rule_.weight_decay == 0) return;
    prefetch_values<Vectors>(values_ + row * width_, width_);
    if (second_) prefetch_values<Vectors>(second_ + row * width_, width_);
    if (is_rowwise_) return prefetch_line(first_ + row);
    if (epilogue_ == Epilogue::Add) return;
    if (first_) prefetch_values<Vectors>(first_ + row * width_, width_);
  }

  // The sums of `count` rows, each in whole registers with zeros past its width; they are
  // overwritten. Each stage takes all rows, so that one row's square root delays no other's loads.
  SHARDEMB_INLINE void operator()(const uint32_t* rows, int count, int64_t first_ordinal,
                                  V* sums) const {
    const int64_t vectors = Vectors ? Vectors : ceil_div(width_, V::kLanes);
    const auto each_of = [&](int r, const auto& body) SHARDEMB_INLINE_LAMBDA {
      for_each_vector<S, Vectors>(width_, [&](int64_t at, int lanes) SHARDEMB_INLINE_LAMBDA {
        body(Place{r, at, rows[r] * width_ + at, lanes},
             sums[r * vectors + static_cast<uint64_t>(at) / V::kLanes]);
      });
    };
    const auto each = [&](const auto& body) SHARDEMB_INLINE_LAMBDA {
      for (int r = 0; r < count; ++r) each_of(r, body);
    };
    const auto update = [&](const auto& rule) SHARDEMB_INLINE_LAMBDA {
      for (int r = 0; r < count; ++r) {
        const Rounding<T> rounded(shard_, rows[r]);
        each_of(r, [&](Place p, V g) SHARDEMB_INLINE_LAMBDA {
          p.write(values_, rounded(rule(p, p.read(values_), g), p.column));
        });
      }
    };
    const auto sum_squares = [&](S* out) SHARDEMB_INLINE_LAMBDA {
      for (int r = 0; r < count; ++r) {
        V total{};
        each_of(r, [&](Place, V g) SHARDEMB_INLINE_LAMBDA { total = total + g * g; });
        out[r] = total.total();
      }
    };

    if (rule_.scale != 1) each([&](Place, V& g) SHARDEMB_INLINE_LAMBDA { g = g * rule_.scale; });
    if (rule_.weight_decay != 0) {
      each([&](Place p, V& g) SHARDEMB_INLINE_LAMBDA { g = rule_.decayed(g, p.read(values_)); });
    }
    S* const out = static_cast<S*>(shard_.out_values);
    switch (epilogue_) {
      case Epilogue::None:
      case Epilogue::CopyOut:
      case Epilogue::CopyBack:
        return;
      case Epilogue::Coalesce:
        for (int r = 0; r < count; ++r) {
          shard_.out_rows[first_ordinal + r] = shard_.shard.first_row + rows[r];
        }
        return each([&](Place p, V g) SHARDEMB_INLINE_LAMBDA {
          store(out + (first_ordinal + p.number) * width_ + p.column, g, p.lanes);
        });
      case Epilogue::Norms: {
        S norms[kMostRowsEnded] = {};
        if (power_ == 2) {
          sum_squares(norms);
        } else {
          each([&](Place p, V g)
                   SHARDEMB_INLINE_LAMBDA { norms[p.number] = fold(norms[p.number], g, power_); });
        }
        for (int r = 0; r < count; ++r) shard_.norms.set(first_ordinal + r, norms[r]);
        return;
      }
      case Epilogue::Store:
        return each([&](Place p, V g) SHARDEMB_INLINE_LAMBDA { p.write(values_, g); });
      case Epilogue::Add:
        for (int r = 0; first_ && r < count; ++r) first_[rows[r]] = 1;
        return each([&](Place p, V g)
                        SHARDEMB_INLINE_LAMBDA { p.write(values_, p.read(values_) + g); });
      case Epilogue::Renorm:
        for (int r = 0; r < count; ++r) {
          const S factor =
              renorm_factor(static_cast<S>(shard_.norms[first_ordinal + r]), power_, limit_);
          if (factor == 1) continue;
          each_of(r, [&](Place p, V)
                         SHARDEMB_INLINE_LAMBDA { p.write(values_, p.read(values_) * factor); });
        }
        return;
      case Epilogue::Sgd:
        return update([&](Place, V value, V g)
                          SHARDEMB_INLINE_LAMBDA { return rule_.sgd(value, g); });
      case Epilogue::Adagrad:
        return update([&](Place p, V value, V g) SHARDEMB_INLINE_LAMBDA {
          V state = p.read(first_);
          value = rule_.adagrad(value, g, state);
          p.write(first_, state);
          return value;
        });
      case Epilogue::RowwiseAdagrad:
      case Epilogue::RowwiseAdam: {
        const bool is_adam = epilogue_ == Epilogue::RowwiseAdam;
        S rates[kMostRowsEnded], states[kMostRowsEnded];
        if (shard_.norms) {
          for (int r = 0; r < count; ++r)
            rates[r] = static_cast<S>(shard_.norms[first_ordinal + r]);
        } else {
          sum_squares(rates);
        }
        for (int r = 0; r < count; ++r) states[r] = first_[rows[r]];
#pragma omp simd
        for (int r = 0; r < count; ++r) {
          rates[r] = rule_.rowwise_rate(is_adam, rates[r], shard_.table_width, states[r]);
        }
        for (int r = 0; r < count; ++r) first_[rows[r]] = states[r];
        if (is_adam) {
          each([&](Place p, V& g) SHARDEMB_INLINE_LAMBDA {
            p.write(second_, g = rule_.averaged(p.read(second_), g));
          });
        }
        return update([&](Place p, V value, V g) SHARDEMB_INLINE_LAMBDA {
          return rule_.rowwise(value, g, rates[p.number]);
        });
      }
      case Epilogue::Adam:
        return update([&](Place p, V value, V g) SHARDEMB_INLINE_LAMBDA {
          V mean = p.read(first_), square = p.read(second_);
          value = rule_.adam(value, g, mean, square);
          p.write(first_, mean);
          p.write(second_, square);
          return value;
        });
      case Epilogue::Ftrl: {
        // A copy, which the stores can't alias, so that its options stay in registers.
        const Rule<S> rule = rule_;
        if (rule.lr == 0) return;
        S *const zs = first_, *const ns = second_;
        return update([&](Place p, V value, V g) SHARDEMB_INLINE_LAMBDA {
          V z = p.read(zs), n = p.read(ns);
          value = rule.ftrl(value, g, z, n);
          p.write(zs, z);
          p.write(ns, n);
          return value;
        });
      }
    }
  }

 private:
  // A register's worth of one of the rows, in the table and in state of its shape.
  struct Place {
    int number;
    int64_t column, at;
    int lanes;

    template <class U>
    SHARDEMB_INLINE V read(const U* matrix) const {
      return load<S>(matrix + at, lanes);
    }
    template <class U>
    SHARDEMB_INLINE void write(U* matrix, V value) const {
      store(matrix + at, value, lanes);
    }
  };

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
  const Epilogue epilogue_;
  const bool is_rowwise_;
  const S power_, limit_;
  const int64_t width_;
  T* const values_;
  S* const first_;
  S* const second_;
};

}  // namespace shardemb::SHARDEMB_ISA
