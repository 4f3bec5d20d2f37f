// A group of neighbouring lanes that works on one row at a time. Its size is a power of two, at
// most a warp, so it can fold a row with shuffles.
#pragma once

#include "cuda/pack.h"

namespace shardemb::gpu {

// The elements in a pack of sums.
template <class S>
constexpr int kSumPack = kWidestAccess / sizeof(S);

template <class S>
constexpr DType kTypeOf = std::is_same_v<S, double> ? DType::F64 : DType::F32;

SHARDEMB_INLINE int sum_pack(DType table_type) {
  return table_type == DType::F64 ? kSumPack<double> : kSumPack<float>;
}

// Calls `body` with a value of each type in which tables of `types` are summed.
template <class Body>
void for_each_sum_type(TypeSet types, Body body) {
  if (types.has(DType::F32) || types.has(DType::BF16) || types.has(DType::F16)) body(float{});
  if (types.has(DType::F64)) body(double{});
}

template <class S>
SHARDEMB_DEVICE bool is_summed_in(DType table_type) {
  return (table_type == DType::F64) == std::is_same_v<S, double>;
}

// Several packs a lane spread the cost of finding the row, and put more loads in flight.
constexpr int kPacksPerLane = 2;
constexpr int kElementsPerLane = 4;  // where rows don't hold packs

struct GroupShape {
  uint8_t lanes_log2;
  bool packed;

  SHARDEMB_INLINE static GroupShape for_rows(int32_t width, int pack, bool aligned) {
    const bool packed = aligned && width % pack == 0;
    const int64_t accesses = packed ? width / pack : width;
    const int64_t wanted = ceil_div(accesses, packed ? kPacksPerLane : kElementsPerLane);
    const int64_t filling_a_sector = smaller<int64_t>(accesses, packed ? 4 : 16);
    uint8_t lanes_log2 = 0;
    while (1 << lanes_log2 < clamped<int64_t>(wanted, filling_a_sector, kWarp)) ++lanes_log2;
    return {lanes_log2, packed};
  }

  SHARDEMB_INLINE int64_t blocks(int64_t groups) const { return blocks_for(groups << lanes_log2); }
};

struct Group {
  int64_t index;  // within the job
  uint32_t lane, lanes;

  SHARDEMB_DEVICE Group(GroupShape shape, int64_t block)
      : index(thread_index(block) >> shape.lanes_log2),
        lane(threadIdx.x & ((1u << shape.lanes_log2) - 1)),
        lanes(1u << shape.lanes_log2) {}

  // Other groups of the warp may be anywhere else, or gone.
  SHARDEMB_DEVICE uint32_t mask() const {
    return ~0u >> (kWarp - lanes) << (threadIdx.x % kWarp - lane);
  }

  // Joins the lanes' values in a fixed order.
  template <class S, class Join>
  SHARDEMB_DEVICE S fold(S value, Join join) const {
    for (uint32_t distance = lanes / 2; distance > 0; distance /= 2) {
      value = join(value, __shfl_xor_sync(mask(), value, distance));
    }
    return value;
  }

  template <class S>
  SHARDEMB_DEVICE S from_first_lane(S value) const {
    return __shfl_sync(mask(), value, 0, lanes);
  }
};

// A lane's part of a row in one pass of its group: kPacks packs of N elements, a group's width
// apart, so that each access of the group is contiguous. Columns past the row's end read as 0.
template <class S, int N>
struct Slice {
  static constexpr int kPacks = N == 1 ? kElementsPerLane : kPacksPerLane;
  using Values = Array<Array<S, N>, kPacks>;
  template <class T>
  using Packs = Array<Pack<T, N>, kPacks>;

  uint32_t first, step, width;

  SHARDEMB_DEVICE Slice(const Group& group, int32_t row_width, uint32_t pass)
      : first((pass * kPacks * group.lanes + group.lane) * N),
        step(group.lanes * N),
        width(row_width) {}

  // Only a whole warp ever needs more than one.
  SHARDEMB_DEVICE static uint32_t passes(int32_t row_width) {
    return static_cast<uint32_t>(row_width - 1) / (kWarp * kPacks * N) + 1;
  }

  SHARDEMB_DEVICE uint32_t column(int pack) const { return first + pack * step; }
  SHARDEMB_DEVICE bool has(int pack) const { return column(pack) < width; }

  // Calls body(pack, element), also past the row's end.
  template <class Body>
  SHARDEMB_DEVICE static void each(Body body) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < N; ++i) body(k, i);
    }
  }

  template <class T>
  SHARDEMB_DEVICE Packs<T> fetch(const T* row) const {
    Packs<T> packs{};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (has(k)) packs[k] = Pack<T, N>::load(row + column(k));
    }
    return packs;
  }

  template <class T>
  SHARDEMB_DEVICE static Values unpack(const Packs<T>& packs) {
    Values values;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) values[k] = packs[k].template as<S>();
    return values;
  }

  template <class T>
  SHARDEMB_DEVICE Values load(const T* row) const {
    return unpack<T>(fetch(row));
  }

  template <class T>
  SHARDEMB_DEVICE void store(T* row, const Values& values) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (has(k)) Pack<T, N>::of(values[k]).store(row + column(k));
    }
  }

  SHARDEMB_DEVICE void prefetch(const void* row, int element_size) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (has(k)) gpu::prefetch(static_cast<const char*>(row) + column(k) * element_size);
    }
  }
};

// Calls `body` with a pointer to a row of a shard whose values are summed in S. Kernels that branch
// here are compiled for two types of sum, rather than for four types of table.
template <class S, class Body>
SHARDEMB_DEVICE void with_row(void* row, DType type, Body body) {
  if constexpr (std::is_same_v<S, double>) {
    body(static_cast<double*>(row));
  } else if (type == DType::F32) {
    body(static_cast<float*>(row));
  } else if (type == DType::BF16) {
    body(static_cast<BFloat16*>(row));
  } else {
    body(static_cast<Half*>(row));
  }
}

}  // namespace shardemb::gpu
