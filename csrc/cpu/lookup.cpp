// Gather-reduce. A bag's sum stays in registers, so a wide row is done in strips of columns.
#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/vec.h"

namespace shardemb::SHARDEMB_ISA {
namespace {

constexpr int kStripVectors = 8;

// Only the last of the strip's `Vectors` registers may be partly used.
template <class T, int Vectors>
void lookup_strip(const LookupJob job, int32_t first, int32_t last, int32_t column, int32_t width) {
  using S = Sum<T>;
  constexpr int kLanes = Vec<S>::kLanes;
  const Bags& bags = job.bags;
  const T* const values = static_cast<const T*>(job.shard.values) + column;
  const int64_t stride = job.shard.width;
  const int tail = width - (Vectors - 1) * kLanes;
  const int64_t distance = prefetch_distance(width * sizeof(T));
  const int32_t stop = bags.bound(last);
  const auto row_at = [&](int64_t i) SHARDEMB_INLINE_LAMBDA {
    return job.shard.row_of(bags.ids[i], bags.padding);
  };

  int32_t end = bags.bound(first);
  for (int32_t bag = first; bag < last; ++bag) {
    const int32_t begin = end;
    end = bags.bound(bag + 1);
    Vec<S> sum[Vectors] = {};
    for (int32_t i = begin; i < end; ++i) {
      if (i + distance < stop) prefetch(values + row_at(i + distance) * stride, width * sizeof(T));
      const uint32_t row = row_at(i);
      if (row == job.shard.rows) continue;
      const T* from = values + row * stride;
      const S weight = bags.weights ? static_cast<S>(bags.weights[i]) : 1;
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        sum[v] = sum[v] + load<S>(from + v * kLanes, v + 1 < Vectors ? kLanes : tail) * weight;
      }
    }
    if (bags.mean) {
      const S divisor = static_cast<S>(bags.divisor(begin, end));
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sum[v] = sum[v] / divisor;
    }
    with_float_type(job.out.dtype, [&](auto type) SHARDEMB_INLINE_LAMBDA {
      auto* to = static_cast<decltype(type)*>(job.out.data) + bag * job.out.stride + column;
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        store(to + v * kLanes, sum[v], v + 1 < Vectors ? kLanes : tail);
      }
    });
  }
}

template <class T>
void lookup_bags(const LookupJob& job, int64_t first, int64_t last) {
  constexpr int kLanes = Vec<Sum<T>>::kLanes;
  static constexpr decltype(&lookup_strip<T, 1>) kStrips[kStripVectors] = {
      lookup_strip<T, 1>, lookup_strip<T, 2>, lookup_strip<T, 3>, lookup_strip<T, 4>,
      lookup_strip<T, 5>, lookup_strip<T, 6>, lookup_strip<T, 7>, lookup_strip<T, 8>};
  // Equal strips: a narrow last one would pay a whole pass over the ids for a few columns.
  const int64_t vectors = ceil_div(job.shard.width, kLanes);
  const auto strip =
      static_cast<int32_t>(ceil_div(vectors, ceil_div(vectors, kStripVectors)) * kLanes);
  for (int32_t column = 0; column < job.shard.width; column += strip) {
    const int32_t width = smaller(strip, job.shard.width - column);
    kStrips[(width - 1) / kLanes](job, static_cast<int32_t>(first), static_cast<int32_t>(last),
                                  column, width);
  }
}

}  // namespace

void lookup(Context&, DType dtype, const std::vector<LookupJob>& jobs) {
  with_float_type(dtype, [&](auto type) {
    const auto measure = [](const LookupJob& job) {
      const int64_t row_bytes = larger<int64_t>(job.shard.width * sizeof(type), 64);
      return Extent{job.bags.size, (int64_t{job.bags.id_count} + job.bags.size) * row_bytes};
    };
    run_pieces(jobs, measure, lookup_bags<decltype(type)>);
  });
}

}  // namespace shardemb::SHARDEMB_ISA
