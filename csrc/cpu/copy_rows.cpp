// Touched rows and their state, to and from the copies that a rule written in Python updates.
#include "cpu/device.h"
#include "cpu/epilogue.h"
#include "cpu/fetch.h"

namespace shardemb::SHARDEMB_ISA {
namespace {

struct Job {
  ReduceShard shard;
  CopiedArray array;
  bool is_values;
};

template <class T, bool Back>
void copy_range(const Job& job, int64_t first, int64_t last) {
  using S = Sum<T>;
  const ReduceShard& shard = job.shard;
  const int64_t* const ids = shard.copied->ids;
  const int64_t width = job.array.width, distance = prefetch_distance(width * sizeof(T));
  const auto row_at = [&](int64_t i) {
    return static_cast<uint64_t>(ids[i]) - static_cast<uint64_t>(shard.shard.first_row);
  };
  const uint64_t rows = shard.shard.rows;
  T* const values = static_cast<T*>(job.array.rows);
  for (int64_t i = first; i < last; ++i) {
    const uint64_t row = row_at(i), coming = row_at(smaller(i + distance, last - 1));
    if (row >= rows) continue;
    if (coming < rows) prefetch(values + coming * width, width * sizeof(T));
    T* const own = values + row * width;
    S* const copy = static_cast<S*>(job.array.copies) + i * width;
    if constexpr (Back) {
      const Rounding<T> rounded(shard, row);
      for_each_vector<S>(width, [&](int64_t at, int lanes) SHARDEMB_INLINE_LAMBDA {
        store(own + at, rounded(load<S>(copy + at, lanes), at), lanes);
      });
      if (job.is_values && shard.stamps) shard.stamps[row] = shard.period;
    } else {
      for_each_vector<S>(width, [&](int64_t at, int lanes) SHARDEMB_INLINE_LAMBDA {
        store(copy + at, load<S>(own + at, lanes), lanes);
      });
    }
  }
}

}  // namespace

void Cpu::copy_rows(const Reduction& call) const {
  const bool back = call.options.epilogue == Epilogue::CopyBack;
  std::vector<Job> jobs;
  for (int32_t number = 0; number < call.shard_count; ++number) {
    if (!call.reduces(number)) continue;
    const ReduceShard shard = call.resolve(number, 0);
    const CopiedRows& rows = *shard.copied;
    if (const int32_t place = call.offloaded.place_of(number); place >= 0 && !back) {
      ask_for_rows(call.offloaded.all[place], rows.arrays, rows.count, [&](int64_t i) {
        return static_cast<uint32_t>(rows.ids[i] - shard.shard.first_row);
      });
    }
    for (int32_t at = 0; at < rows.arrays; ++at) {
      jobs.push_back({shard, call.copied_arrays[rows.first_array + at], at == 0});
    }
  }
  const auto measure = [](const Job& job) {
    const int64_t count = job.shard.copied->count;
    return Extent{count, count * larger<int64_t>(job.array.width * size_of(job.array.type), 64)};
  };
  run_pieces(jobs.data(), jobs.size(), measure, [&](const Job& job, int64_t first, int64_t last) {
    with_float_type(job.array.type, [&](auto type) {
      using T = decltype(type);
      (back ? copy_range<T, true> : copy_range<T, false>)(job, first, last);
    });
  });
}

}  // namespace shardemb::SHARDEMB_ISA
