// A shard's gradient entries, sorted by row.
#pragma once

#include "common/reduce.h"
#include "cpu/threads.h"

namespace shardemb::SHARDEMB_ISA {

// An entry's key has its row in the high half, and its place among the sources in the low half.
SHARDEMB_INLINE uint32_t row_in(uint64_t key) { return static_cast<uint32_t>(key >> 32); }
SHARDEMB_INLINE uint32_t source_in(uint64_t key) { return static_cast<uint32_t>(key); }

template <class S>
struct Source {
  const void* gradient;
  S factor;
};

template <class S>
struct Sorted {
  const uint64_t* keys;
  const Source<S>* sources;
  int64_t size;  // leaves out the ids that touch nothing
};

// Keys and sources for a job's ids [first, last). Ids without weights share their bag's source.
template <class S>
void expand(const GradientJob job, const Shard shard, int32_t first, int32_t last, int64_t base,
            uint64_t* keys, Source<S>* sources) {
  const Bags& bags = job.bags;
  const int64_t row_bytes = job.gradient.stride * size_of(job.gradient.dtype);
  const uint64_t untouched = uint64_t{shard.rows} << 32;
  keys += base;
  bags.ids.with_pointer(0, [&](const auto* ids) {
    for (int64_t i = first; i < last; ++i) {
      keys[i] = uint64_t{shard.row_of(ids[i], bags.padding)} << 32;
    }
  });
  // The last bag that starts at or before `first`.
  int32_t bag = 0;
  for (int32_t span = bags.size; span > 1; span -= span / 2) {
    bag += bags.bound(bag + span / 2) <= first ? span / 2 : 0;
  }
  int32_t i = first;
  uint64_t source = base + first;
  for (; i < smaller(bags.bound(0), last); ++i) keys[i] = untouched;
  for (int32_t begin = bags.bound(bag), end; bag < bags.size && i < last; ++bag, begin = end) {
    end = bags.bound(bag + 1);
    const int32_t stop = smaller(end, last);
    const double factor = job.bag_factor(begin, end);
    const void* gradient = static_cast<const char*>(job.gradient.data) + bag * row_bytes;
    if (bags.weights) {
      for (; i < stop; ++i, ++source) {
        keys[i] |= source;
        sources[source] = {gradient, static_cast<S>(factor * bags.weights[i])};
      }
    } else if (i < stop) {
      do {
        keys[i] |= source;
        asm volatile("");  // bags are short, and vector code would be slower
      } while (++i < stop);
      sources[source++] = {gradient, static_cast<S>(factor)};
    }
  }
  for (; i < last; ++i) keys[i] = untouched;
}

// A stable radix sort on rows up to `highest`. Returns whichever array holds the result.
inline uint64_t* sort_by_row(uint64_t* keys, uint64_t* spare, int64_t size, uint32_t highest,
                             int threads) {
  const int bits = 32 - __builtin_clz(highest);
  // Short lists take narrow digits, since a pass clears and scans a counter for each value.
  const int passes = static_cast<int>(ceil_div(bits, size >= 2048 ? 11 : size >= 64 ? 8 : 4));
  const int digit_bits = static_cast<int>(ceil_div(bits, passes));
  const int64_t digits = int64_t{1} << digit_bits, share = ceil_div(size, threads);
  uint32_t* const counters = scratch<uint32_t, struct Counters>(digits * threads);
  for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
    const auto for_each_key = [&](auto body) {
      run_tasks(threads, threads, [=](int64_t part) {
        uint32_t* const mine = counters + part * digits;
        for (int64_t i = part * share, end = smaller(i + share, size); i < end; ++i) {
          body(keys[i], mine[keys[i] >> shift & (digits - 1)]);
        }
      });
    };
    std::fill_n(counters, digits * threads, 0);
    for_each_key([](uint64_t, uint32_t& count) { ++count; });
    uint32_t before = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int part = 0; part < threads; ++part) {
        before += std::exchange(counters[part * digits + digit], before);
      }
    }
    for_each_key([spare](uint64_t key, uint32_t& next) { spare[next++] = key; });
    std::swap(keys, spare);
  }
  return keys;
}

// The result lives in the calling thread's scratch space.
template <class S>
Sorted<S> sort_entries(const ReduceShard& shard, const GradientJob* jobs, int threads) {
  const int64_t size = shard.entries, share = ceil_div(size, threads);
  uint64_t* keys = scratch<uint64_t, struct Keys>(2 * size);
  Source<S>* const sources = scratch<Source<S>, struct Sources>(size);
  run_tasks(threads, threads, [&](int64_t part) {
    int64_t base = 0;
    for (const GradientJob* job = jobs; job != jobs + shard.jobs; base += job++->bags.id_count) {
      const int64_t first = larger<int64_t>(part * share - base, 0);
      const int64_t last = smaller<int64_t>((part + 1) * share - base, job->bags.id_count);
      if (first >= last) continue;
      expand(*job, shard.shard, static_cast<int32_t>(first), static_cast<int32_t>(last), base, keys,
             sources);
    }
  });
  keys = sort_by_row(keys, keys + size, size, shard.shard.rows, threads);
  const uint64_t untouched = uint64_t{shard.shard.rows} << 32;
  return {keys, sources, std::lower_bound(keys, keys + size, untouched) - keys};
}

}  // namespace shardemb::SHARDEMB_ISA
