// Segment-reduce. Sorted entries are cut into chunks of a fixed size. A first pass sums each chunk
// that lies within one row; in the second, the chunk in which a row starts adds those sums and the
// row's other entries, in order. So a hot row is shared out, and no sum depends on the threads.
#include "cpu/ending.h"
#include "cpu/kernels.h"
#include "cpu/sort.h"

namespace shardemb::SHARDEMB_ISA {
namespace {

constexpr int64_t kChunk = 1024;

template <class T>
class ShardReducer {
  using S = Sum<T>;
  using V = Vec<S>;

 public:
  ShardReducer(DType dtype, const ReduceShard& shard, const GradientJob* jobs,
               const ReduceOptions& options, int threads)
      : shard_(shard),
        options_(options),
        threads_(threads),
        table_type_(dtype),
        gradient_type_(jobs->gradient.dtype),
        width_(shard.shard.width),
        vectors_(ceil_div(width_, V::kLanes)),
        sorted_(sort_entries<S>(shard, jobs, threads)),
        chunks_(ceil_div(sorted_.size, kChunk)),
        partials_(scratch<V, struct Partials>(sorted_.size / kChunk * vectors_)),
        first_slots_(scratch<int64_t, struct FirstSlots>(chunks_ + 1)) {}

  void run() const {
    run_tasks(chunks_, threads_, [&](int64_t chunk) { prepare(chunk); });
    first_slots_[0] = 0;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      first_slots_[chunk + 1] += first_slots_[chunk];
    }
    if (shard_.out_count) *shard_.out_count = first_slots_[chunks_];
    // Prefetching starts afresh in each task, so a task takes many chunks.
    const int64_t share = ceil_div(larger<int64_t>(chunks_, 1), threads_ > 1 ? 8 * threads_ : 1);
    run_tasks(ceil_div(chunks_, share), threads_,
              [&](int64_t task) { finish(task * share, smaller((task + 1) * share, chunks_)); });
  }

 private:
  SHARDEMB_INLINE uint32_t row(int64_t i) const { return row_in(sorted_.keys[i]); }
  SHARDEMB_INLINE const Source<S>& source(int64_t i) const {
    return sorted_.sources[source_in(sorted_.keys[i])];
  }

  SHARDEMB_INLINE bool starts_uniform_chunk(int64_t i) const {
    return i % kChunk == 0 && i + kChunk <= sorted_.size && row(i) == row(i + kChunk - 1);
  }

  // `Vectors` is as in for_each_vector. Where it is known, the gradients have the table's type.
  template <int Vectors, class Body>
  SHARDEMB_INLINE void with_gradient(const void* row, const Body& body) const {
    if constexpr (Vectors > 0) return body(static_cast<const T*>(row));
    with_float_type(gradient_type_, [&](auto type) SHARDEMB_INLINE_LAMBDA {
      body(static_cast<const decltype(type)*>(row));
    });
  }

  template <int Vectors, class Body>
  SHARDEMB_INLINE void for_each_sum(V* sum, const Body& body) const {
    for_each_vector<S, Vectors>(width_, [&](int64_t at, int count) SHARDEMB_INLINE_LAMBDA {
      body(at, count, sum[static_cast<uint64_t>(at) / V::kLanes]);
    });
  }

  template <int Vectors>
  SHARDEMB_INLINE void clear(V* sum) const {
    for_each_sum<Vectors>(sum, [](int64_t, int, V& to) SHARDEMB_INLINE_LAMBDA { to = V{}; });
  }

  template <int Vectors>
  SHARDEMB_INLINE void add(int64_t i, V* sum) const {
    const Source<S> from = source(i);
    with_gradient<Vectors>(from.gradient, [&](const auto* gradient) SHARDEMB_INLINE_LAMBDA {
      for_each_sum<Vectors>(sum, [&](int64_t at, int count, V& to) SHARDEMB_INLINE_LAMBDA {
        to = to + load<S>(gradient + at, count) * from.factor;
      });
    });
  }

  // Counts the rows that start in a chunk, and sums it if it lies within one.
  void prepare(int64_t chunk) const {
    const int64_t begin = chunk * kChunk, end = smaller(begin + kChunk, sorted_.size);
    int64_t starts = begin == 0;
    if (options_.needs_slots(shard_)) {
      for (int64_t i = larger<int64_t>(begin, 1); i < end; ++i) starts += row(i) != row(i - 1);
    }
    first_slots_[chunk + 1] = starts;
    if (!starts_uniform_chunk(begin)) return;
    V* const sum = partials_ + chunk * vectors_;
    clear<0>(sum);
    for (int64_t i = begin; i < end; ++i) add<0>(i, sum);
  }

  // Rows of the common sizes are summed and ended without leaving the registers.
  void finish(int64_t first_chunk, int64_t last_chunk) const {
    if constexpr (!std::is_same_v<T, double>) {
      switch (gradient_type_ == table_type_ ? vectors_ : 0) {
        case 1:
          return finish_rows<1>(first_chunk, last_chunk);
        case 2:
          return finish_rows<2>(first_chunk, last_chunk);
        case 4:
          return finish_rows<4>(first_chunk, last_chunk);
        case 8:
          return finish_rows<8>(first_chunk, last_chunk);
      }
    }
    finish_rows<0>(first_chunk, last_chunk);
  }

  template <int Vectors>
  __attribute__((noinline)) void finish_rows(int64_t first_chunk, int64_t last_chunk) const {
    // A local copy stays in registers, since no store to a row can change it.
    const ShardReducer self = *this;
    const RowEnding<T, Vectors> ending(shard_, options_);
    V registers[Vectors ? Vectors : 1];
    V* const sum = Vectors ? registers : scratch<V, struct RowSum>(vectors_);
    const int64_t size = sorted_.size, end = smaller(last_chunk * kChunk, size);
    const int64_t distance = prefetch_distance(ending.bytes_touched());
    int64_t i = first_chunk * kChunk, slot = first_slots_[first_chunk];
    while (i > 0 && i < end && row(i) == row(i - 1)) ++i;
    while (i < end) {
      const uint32_t current = self.row(i);
      self.template clear<Vectors>(sum);
      do {
        const int64_t ahead = smaller(i + distance, size - 1);
        ending.prefetch_row(self.row(ahead));
        self.template with_gradient<Vectors>(self.source(ahead).gradient,
                                             [&](const auto* gradient) SHARDEMB_INLINE_LAMBDA {
                                               prefetch_values<Vectors>(gradient, self.width_);
                                             });
        if (__builtin_expect(self.starts_uniform_chunk(i), 0)) {
          const V* partial = partials_ + i / kChunk * vectors_;
          self.template for_each_sum<Vectors>(
              sum, [&](int64_t, int, V& to) SHARDEMB_INLINE_LAMBDA { to = to + *partial++; });
          i += kChunk;
        } else {
          self.template add<Vectors>(i++, sum);
        }
      } while (i < size && self.row(i) == current);
      ending(current, slot++, sum);
    }
  }

  const ReduceShard& shard_;
  const ReduceOptions& options_;
  const int threads_;
  const DType table_type_, gradient_type_;
  const int64_t width_, vectors_;
  const Sorted<S> sorted_;
  const int64_t chunks_;
  V* const partials_;
  int64_t* const first_slots_;
};

}  // namespace

void reduce(Context&, DType dtype, const std::vector<ReduceShard>& shards,
            const std::vector<GradientJob>& jobs, const ReduceOptions& options) {
  if (options.skip && *options.skip) return;
  const auto bytes = [&](const ReduceShard* shard) {
    return shard->entries * larger<int64_t>(shard->shard.width * size_of(dtype), 128);
  };
  const auto run = [&](const ReduceShard* shard, int threads) {
    with_float_type(dtype, [&](auto type) {
      ShardReducer<decltype(type)>(dtype, *shard, &jobs[shard->first_job], options, threads).run();
    });
  };
  std::vector<const ReduceShard*> queue;
  int64_t total = 0;
  for (const ReduceShard& shard : shards) {
    queue.push_back(&shard);
    total += bytes(&shard);
  }
  std::sort(queue.begin(), queue.end(), [&](auto a, auto b) { return bytes(a) > bytes(b); });
  // A shard that one thread does alone stays in that core's cache. Those too large to balance so
  // are done first, each by all threads.
  const int threads = threads_for(total);
  size_t next = 0;
  for (; next < queue.size() && 2 * threads * bytes(queue[next]) > total; ++next) {
    const int helpers = threads_for(bytes(queue[next]));
    if (helpers == 1) break;
    run(queue[next], helpers);
  }
  run_tasks(static_cast<int64_t>(queue.size() - next), threads,
            [&](int64_t task) { run(queue[next + task], 1); });
}

}  // namespace shardemb::SHARDEMB_ISA
