// The softmax and the ranking of a block of scores. One thread takes a query's whole line, which
// stays in its first-level cache, so no result depends on the number of threads.
#include "common/scores.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/device.h"
#include "cpu/vec.h"

namespace shardemb::SHARDEMB_ISA {
namespace {

template <class S>
using Lanes = typename Vec<S>::Native;

// exp(x) for x <= 0, to about one unit in the last place. What would be subnormal is 0.
// With `LessOne` it is exp(x) - 1, and as exact near 0.
template <class S, bool LessOne = false>
SHARDEMB_INLINE Lanes<S> exponential(Lanes<S> x) {
  using Limits = std::numeric_limits<S>;
  typedef std::conditional_t<sizeof(S) == 4, uint32_t, uint64_t> Bits
      __attribute__((vector_size(kVectorBytes)));
  constexpr int kFractionBits = Limits::digits - 1, kDegree = sizeof(S) == 4 ? 7 : 13;
  // x = n ln 2 + r. Adding kRounder leaves n, with the exponent's bias, in the lowest bits.
  constexpr S kRounder = S(1.5) * (uint64_t{1} << kFractionBits) + (Limits::max_exponent - 1);
  const Lanes<S> rounded = x * S(1.4426950408889634) + kRounder, n = rounded - kRounder;
  // The first part of ln 2 has so few bits that n times it is exact.
  const Lanes<S> r = x - n * S(0.693359375) - n * S(-2.1219444005469058277e-4);
  constexpr auto kTaylor = [] {
    std::array<S, kDegree + 1> terms{1};
    double term = 1;
    for (int i = 1; i <= kDegree; ++i) terms[i] = static_cast<S>(term /= i);
    return terms;
  }();
  Lanes<S> sum = r * kTaylor[kDegree] + kTaylor[kDegree - 1];
#pragma GCC unroll 16
  for (int i = kDegree - 2; i >= 1; --i) sum = sum * r + kTaylor[i];
  const Lanes<S> power = bit_cast<Lanes<S>>(bit_cast<Bits>(rounded) << kFractionBits);
  const Lanes<S> result = LessOne ? sum * r * power + (power - 1) : (sum * r + 1) * power;
  return x < S(0.693) * Limits::min_exponent ? Lanes<S>{} - S{LessOne} : result;
}

template <class S>
SHARDEMB_INLINE Lanes<S> hyperbolic_tangent(Lanes<S> x) {
  const Lanes<S> less_one = exponential<S, true>((x < 0 ? x : -x) * 2);
  const Lanes<S> negative = less_one / (less_one + 2);
  return x < 0 ? negative : -negative;
}

// The first `count` of the values, and `filler` in the other lanes.
template <class S>
SHARDEMB_INLINE Lanes<S> filled(Lanes<S> values, int count, S filler) {
  if (count == Vec<S>::kLanes) return values;
  Lanes<S> numbers{};
  for (int i = 0; i < Vec<S>::kLanes; ++i) numbers[i] = i;
  return numbers < S(count) ? values : Lanes<S>{} + filler;
}

// A bit for each lane that is above `limit`, or where either is NaN.
template <class S>
SHARDEMB_INLINE uint32_t lanes_above(Lanes<S> values, S limit) {
#if defined(__AVX512F__)
  if constexpr (sizeof(S) == 4)
    return _mm512_cmp_ps_mask(values, _mm512_set1_ps(limit), _CMP_NLE_UQ);
#elif defined(__AVX2__)
  if constexpr (sizeof(S) == 4) return _mm256_movemask_ps(bit_cast<__m256>(~(values <= limit)));
#endif
  uint32_t bits = 0;
  for (int i = 0; i < Vec<S>::kLanes; ++i) bits |= uint32_t{!(values[i] <= limit)} << i;
  return bits;
}

// Under a cap, a line is taken in pieces, whose tanh is worked out once and stays in the cache.
constexpr int32_t kCappedAtOnce = 1024;

// Calls body(first, count, tanh(score / cap) of so many scores).
template <class T, class Body, class S = Sum<T>>
void for_each_capped(const T* line, int32_t rows, S cap, const Body& body) {
  alignas(64) S tangents[kCappedAtOnce];
  const S inverse = 1 / cap;
  for (int32_t first = 0; first < rows; first += kCappedAtOnce) {
    const int32_t size = smaller(kCappedAtOnce, rows - first);
    for_each_vector<S>(size, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
      const Lanes<S> scores = load<S>(line + first + at, count).lanes;
      store(tangents + at, Vec<S>{hyperbolic_tangent<S>(scores * inverse)});
    });
    body(first, size, tangents);
  }
}

// Of `rows` scores, each times `scale` if they are `Scaled`. The target may lie outside them.
template <bool Scaled, class T, class S>
void add_scores(SoftmaxSums& sums, const T* line, int32_t rows, int32_t target, S scale) {
  const auto scores_at = [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
    return Scaled ? load<S>(line + at, count) * scale : load<S>(line + at, count);
  };
  Lanes<S> tops = Lanes<S>{} + kLowest<S>;
  Vec<S> scores{}, exponentials{};
  for_each_vector<S>(rows, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
    const Lanes<S> values = filled(scores_at(at, count).lanes, count, kLowest<S>);
    tops = values > tops ? values : tops;
    scores = scores + scores_at(at, count);
  });
  S largest = kLowest<S>;
  for (int i = 0; i < Vec<S>::kLanes; ++i) largest = larger(largest, tops[i]);
  const S shift = shift_for(largest);
  for_each_vector<S>(rows, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
    exponentials.lanes +=
        exponential<S>(filled(scores_at(at, count).lanes, count, kLowest<S>) - shift);
  });
  sums.add(largest, exponentials.total(), scores.total());
  if (target >= 0 && target < rows) sums.target = convert<S>(line[target]) * scale;
}

template <class T, class S = Sum<T>>
void run_line(const SoftmaxJob& job, int32_t query) {
  const T* const line = job.scores.line<T>(query);
  const int32_t rows = job.scores.rows, target = job.scores.place_of(job.targets[query]);
  const auto cap = static_cast<S>(job.cap);
  if (cap == 0) return add_scores<false>(job.sums[query], line, rows, target, S{1});
  for_each_capped(line, rows, cap, [&](int32_t first, int32_t count, const S* tangents) {
    add_scores<true>(job.sums[query], tangents, count, target - first, cap);
  });
}

// From `rows` scores; or if they are `Capped`, from their tanh(score / cap).
template <bool Capped, class From, class T, class S>
void write_gradients(const SoftmaxTerms& terms, const From* from, T* line, int32_t rows,
                     int32_t target, S cap) {
  const S largest = terms.largest, factor = terms.factor, uniform = terms.uniform;
  // Subnormal gradients would slow the products that follow, by up to a hundred times.
  const S least = std::numeric_limits<S>::min() / std::abs(factor);
  const auto gradient = [&](Lanes<S> given, S less) SHARDEMB_INLINE_LAMBDA {
    const Lanes<S> share = exponential<S>((Capped ? given * cap : given) - largest);
    const Lanes<S> plain = (share < least ? Lanes<S>{} : share) * factor - less;
    return Capped ? plain * (1 - given * given) : plain;
  };
  const bool has_target = target >= 0 && target < rows;
  const S less = uniform + static_cast<S>(terms.target);
  const S of_target = has_target ? gradient(Lanes<S>{} + convert<S>(from[target]), less)[0] : 0;
  for_each_vector<S>(rows, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
    store(line + at, Vec<S>{gradient(load<S>(from + at, count).lanes, uniform)}, count);
  });
  if (has_target) line[target] = convert<T>(of_target);
}

template <class T, class S = Sum<T>>
void run_line(const SoftmaxGradientJob& job, int32_t query) {
  T* const line = job.scores.line<T>(query);
  const int32_t rows = job.scores.rows, target = job.scores.place_of(job.targets[query]);
  const auto cap = static_cast<S>(job.cap);
  if (cap == 0) return write_gradients<false>(job.terms[query], line, line, rows, target, cap);
  for_each_capped(line, rows, cap, [&](int32_t first, int32_t count, const S* tangents) {
    write_gradients<true>(job.terms[query], tangents, line + first, count, target - first, cap);
  });
}

// Sorts the offers, and merges them into the `k` rows of `best`, which are in order.
__attribute__((noinline)) void merge(Ranked* best, int64_t k, Ranked* offers, int64_t count) {
  const auto precedes = [](const Ranked& a, const Ranked& b) { return a.precedes(b); };
  if (count > k) std::nth_element(offers, offers + k, offers + count, precedes);
  count = smaller(count, k);
  std::sort(offers, offers + count, precedes);
  // Old rows only move back, so the last go first. The empty places among them needn't move.
  int64_t end = std::partition_point(best, best + k, [](auto row) { return row.id >= 0; }) - best;
  for (int64_t i = count - 1; i >= 0; --i) {
    const int64_t before = std::lower_bound(best, best + end, offers[i], precedes) - best;
    const int64_t moved = smaller(end, k - i - 1) - before;
    if (moved > 0) std::memmove(best + before + i + 1, best + before, moved * sizeof(Ranked));
    if (before + i < k) best[before + i] = offers[i];
    end = before;
  }
}

// Of n rows in random order only about k ln(n / k) beat the worst that is kept: 115 of a million,
// for k = 10.
template <class T, class S = Sum<T>>
void run_line(const SelectJob& job, int32_t query) {
  constexpr int64_t kMostOffers = 1024;
  const T* const line = job.scores.line<T>(query);
  Ranked* const best = job.best + int64_t{query} * job.k;
  const Ranked& worst = best[job.k - 1];
  const int64_t room = smaller(2 * int64_t{job.k}, kMostOffers);
  Ranked offers[kMostOffers];
  int64_t offered = 0;
  S limit = static_cast<S>(worst.score());
  for_each_vector<S>(job.scores.rows, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
    uint32_t above = lanes_above<S>(load<S>(line + at, count).lanes, limit) & ((1u << count) - 1);
    for (; __builtin_expect(above != 0, 0); above &= above - 1) {
      const int64_t place = at + trailing_zeros(above);
      const Ranked row = Ranked::of(convert<S>(line[place]), job.scores.first_row + place);
      if (!row.precedes(worst) || job.exclusions.has(query, row.id)) continue;
      offers[offered++] = row;
      if (offered < room) continue;
      merge(best, job.k, offers, std::exchange(offered, 0));
      limit = static_cast<S>(worst.score());
    }
  });
  if (offered) merge(best, job.k, offers, offered);
}

template <class T, class S = Sum<T>>
void run_line(const CountJob& job, int32_t query) {
  const T* const line = job.scores.line<T>(query);
  const Target<S> target(job, query);
  const int32_t rows = job.scores.rows;
  int32_t count = 0;
  for (int32_t at = 0; at < rows; ++at) count += target.follows(convert<S>(line[at]), at);
  job.counts[query] += count - target.template count_excluded<T>(job, query, 0, 1);
}

template <class Job>
void run_lines(const Job& job) {
  const Scores& scores = job.scores;
  void (*run)(const Job&, int32_t) = nullptr;
  with_float_type(scores.dtype, [&](auto type) { run = run_line<decltype(type)>; });
  const int threads = threads_for(int64_t{scores.queries} * scores.rows * size_of(scores.dtype));
  const int64_t tasks = 4 * threads;
  run_tasks(tasks, threads, [&](int64_t task) {
    const int64_t end = scores.queries * (task + 1) / tasks;
    for (int64_t query = scores.queries * task / tasks; query < end; ++query) run(job, query);
  });
}

}  // namespace

void Cpu::sum_softmax(Context&, const SoftmaxJob& job) { run_lines(job); }
void Cpu::softmax_gradient(Context&, const SoftmaxGradientJob& job) { run_lines(job); }
void Cpu::select_best(Context&, const SelectJob& job) { run_lines(job); }
void Cpu::count_better(Context&, const CountJob& job) { run_lines(job); }

}  // namespace shardemb::SHARDEMB_ISA
