// A job is one unit of a kernel's work: some bags of ids, one shard, and a row for each bag. Jobs
// lie in device memory, where the engine's phases write them. Their pointers and extents are
// trusted; the values of ids and offsets are not, and must never lead a kernel outside the extents.
#pragma once

#include "common/dtype.h"

namespace shardemb {

// An array whose elements have one of two sizes. `data` is null where the array is absent.
template <class Narrow, class Wide>
struct EitherArray {
  void* data;
  bool wide;

  SHARDEMB_INLINE explicit operator bool() const { return data != nullptr; }
  SHARDEMB_INLINE Wide operator[](int64_t i) const {
    return wide ? static_cast<const Wide*>(data)[i] : static_cast<const Narrow*>(data)[i];
  }
  // Calls body(pointer to element `at`), so that a loop in it needn't ask for the size each time.
  template <class Body>
  auto with_pointer(int64_t at, const Body& body) const {
    return wide ? body(static_cast<Wide*>(data) + at) : body(static_cast<Narrow*>(data) + at);
  }
  SHARDEMB_INLINE int item_size() const { return wide ? sizeof(Wide) : sizeof(Narrow); }
  SHARDEMB_INLINE EitherArray from(int64_t i) const {
    return {static_cast<char*>(data) + i * item_size(), wide};
  }
  SHARDEMB_INLINE void set(int64_t i, Wide value) const {
    if (wide) {
      static_cast<Wide*>(data)[i] = value;
    } else {
      static_cast<Narrow*>(data)[i] = static_cast<Narrow>(value);
    }
  }
};
using Integers = EitherArray<int32_t, int64_t>;
using Reals = EitherArray<float, double>;

// Ids grouped in bags.
struct Bags {
  Integers ids;      // absent: the rows of the shard, one after another
  Integers offsets;  // size + 1 bounds. Absent: each id is a bag, and size == id_count
  Reals weights;     // one per id, or absent
  int64_t padding;   // an id that counts for nothing, or -1
  int32_t id_count;
  int32_t size;
  bool mean;

  // Where `bag` starts, which is where the one before it ends.
  SHARDEMB_INLINE int32_t bound(int32_t bag) const {
    return offsets ? static_cast<int32_t>(clamped<int64_t>(offsets[bag], 0, id_count)) : bag;
  }

  // What a bag's sum is divided by. Ids of other shards count.
  SHARDEMB_INLINE int32_t divisor(int32_t begin, int32_t end) const {
    if (!mean) return 1;
    int32_t count = end - begin;
    if (padding >= 0) {
#ifdef __CUDA_ARCH__
#pragma unroll 2  // left to itself, nvcc makes this loop most of a kernel's code
#endif
      for (int32_t i = begin; i < end; ++i) count -= ids[i] == padding;
    }
    return larger(count, 1);
  }
};

// A rectangle of a table, dense and row-major.
struct Shard {
  // As `first_row`, in the lookups of a GPU: each id is its row's address, or at most 0 for none.
  static constexpr int64_t kByAddress = -1;

  void* values;
  int64_t first_row;
  uint32_t rows;
  int32_t width;

  // The shard's row for an id; `rows` for padding and for ids that the shard lacks.
  SHARDEMB_INLINE uint32_t row_of(int64_t id, int64_t padding) const {
    const uint64_t row = static_cast<uint64_t>(id) - static_cast<uint64_t>(first_row);
    return row < rows && id != padding ? static_cast<uint32_t>(row) : rows;
  }

  // The same row's address, or null. Rows are `stride` bytes apart.
  SHARDEMB_INLINE char* address_of(int64_t id, int64_t padding, int64_t stride) const {
    if (first_row == kByAddress) return reinterpret_cast<char*>(larger<int64_t>(id, 0));
    const uint32_t row = row_of(id, padding);
    return row < rows ? static_cast<char*>(values) + row * stride : nullptr;
  }

  SHARDEMB_INLINE uint32_t row_at(const Bags& bags, int32_t position) const {
    return bags.ids ? row_of(bags.ids[position], bags.padding) : smaller<uint32_t>(position, rows);
  }
};

// One row of the shard's width for each bag, of any table type: outputs, or their gradients.
struct BagRows {
  void* data;
  int64_t stride;  // in elements
  DType dtype;
};

// out[bag] = sum over the bag's ids of weight * shard[id], in order, over the divisor.
//
// Besides tables, this reads the rows that other ranks sent and the gradients of the outputs, so
// here the rows of `shard` need not be dense. A shard without rows gives zeros.
struct LookupJob {
  Shard shard;
  int64_t stride;  // between the shard's rows, in elements
  DType type;      // the shard's
  Bags bags;
  BagRows out;
};

// out[i] = dot(shard[ids[i]], gradient[bag of i]). It starts as 0, which skipped ids keep.
struct WeightGradientJob {
  Shard shard;
  DType type;
  Bags bags;
  BagRows gradient;
  Reals out;
};

// to[i] = from[i] - origin. Any values can be copied with an origin of 0.
struct CopyJob {
  int32_t* to;
  const int32_t* from;
  int64_t words;
  int32_t origin;
};

// An array of jobs. Those without work are skipped.
template <class Job>
struct Jobs {
  Job* all;
  int32_t count;
  int64_t bytes;  // roughly how many they write, from which a GPU's grid is sized
};

// A set of table dtypes. A GPU launches once for each that a call has.
struct TypeSet {
  uint32_t bits;

  void add(DType type) { bits |= 1u << static_cast<int>(type); }
  bool has(DType type) const { return bits >> static_cast<int>(type) & 1; }
};

struct Lookups {
  Jobs<LookupJob> jobs;
  TypeSet types;
};

struct WeightGradients {
  Jobs<WeightGradientJob> jobs;
  TypeSet types;
};

// values[r][c] = std * normal(row_key(seed, 0, first_row + r), first_column + c)
struct InitializeJob {
  Shard shard;
  int64_t first_column;
  uint64_t seed;
  double std;
};

}  // namespace shardemb
