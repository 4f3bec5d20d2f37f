// A set-associative cache of offloaded rows, which writes a changed row back when it is replaced.
//
// A lookup stamps the lines that it hits, lists the distinct rows that it misses, and gives each
// the least recently used line of its set. One kernel then swaps those lines with host memory. A
// miss whose set is full of this call's rows goes to a buffer for the call.
//
// An update finds its rows anew, so nothing has to stay in the cache from one call to the next. It
// changes a row where it is: in its line, or else in host memory.
#include "common/random.h"
#include "cuda/cache.h"

namespace shardemb::gpu {
namespace {

// Beyond this much, a lookup reads the pinned rows that got no line where they lie.
constexpr int64_t kMostBufferBytes = 256 << 20;
// Eight lanes fill a request of 128 bytes, which is the most that one can have on the bus. 128
// blocks keep half a megabyte in flight, and leave most of the GPU to other streams.
constexpr int kLanesPerMiss = 8, kMostSwapBlocks = 128;

SHARDEMB_DEVICE uint32_t set_of(const OffloadedShard& shard, uint32_t row) {
  return static_cast<uint32_t>((mix64(row) >> 32) * shard.set_count >> 32);
}

SHARDEMB_DEVICE uint32_t find_line(const OffloadedShard& shard, uint32_t row) {
  if (shard.set_count == 0) return Miss::kNoLine;
  const uint32_t set = set_of(shard, row);
  const auto tags = Pack<int32_t, kMostWays>::load(shard.sets[set].tags).as<int32_t>();
  uint32_t line = Miss::kNoLine;
#pragma unroll
  for (int way = 0; way < kMostWays; ++way) {
    if (static_cast<uint32_t>(tags[way]) == row + 1) line = set * shard.ways + way;
  }
  return line;
}

SHARDEMB_DEVICE uint32_t& stamp_of(const OffloadedShard& shard, uint32_t line) {
  return shard.sets[line / shard.ways].stamps[line % shard.ways];
}

SHARDEMB_DEVICE int64_t take(int64_t* counter, int64_t amount) {
  using Count = unsigned long long;
  return atomicAdd(reinterpret_cast<Count*>(counter), static_cast<Count>(amount));
}

struct Tally {
  int64_t misses, buffer_bytes;
};

// A job's rows, as they were before its ids became addresses.
struct Wanted {
  Shard shard;
  Integers ids;
  int64_t padding;
  int32_t place;
};

struct Fetching {
  Fetch call;
  Wanted* wanted;
  int32_t* firsts;  // of each job's ids, and the end of the last
  int64_t* addresses;
  // A hash set of the missed rows, with two entries for each id, and each one's place in `misses`.
  unsigned long long* missed;
  int32_t* miss_of_entry;
  Miss* misses;
  Tally* tally;
  char* buffers;
  int64_t buffer_bytes;

  SHARDEMB_DEVICE int32_t operator()(int32_t job) const { return firsts[job]; }
  SHARDEMB_DEVICE int64_t entries() const { return 2 * int64_t{firsts[call.count]}; }
};

struct StartClocks : Fetching {
  SHARDEMB_DEVICE void operator()(int64_t place) const {
    call.shards.all[place].counts->clock += 2;
    if (place == 0) *tally = {};
  }
};

// A prefix sum, which gives each job a range of the addresses in the place of its ids.
struct PlaceAddresses : Fetching {
  SHARDEMB_DEVICE int64_t operator()(int64_t number) const {
    return number < call.count && call.jobs[number].shard ? call.jobs[number].bags->id_count : 0;
  }

  SHARDEMB_DEVICE void operator()(int64_t number, int64_t before, int64_t own) const {
    const int32_t first = firsts[number] =
        static_cast<int32_t>(smaller<int64_t>(before, call.most_ids));
    if (own == 0) return;
    const FetchJob job = call.jobs[number];
    Bags& bags = *job.bags;
    wanted[number] = {*job.shard, bags.ids, bags.padding, job.place};
    job.shard->first_row = Shard::kByAddress;
    bags.ids = {addresses + first, true};
    bags.padding = bags.padding < 0 ? -1 : 0;
    // Only a damaged message has more ids than its header told.
    if (before + own <= call.most_ids) return;
    bags.size = 0;
    bags.id_count = call.most_ids - first;
  }
};

struct ClearMissed : Fetching {
  SHARDEMB_DEVICE void operator()(int64_t entry) const {
    if (entry < entries()) missed[entry] = 0;
  }
};

// Until it is known, a miss's address is -2 minus its entry in the hash set.
struct FindRow : Fetching {
  SHARDEMB_DEVICE void operator()(int32_t number, int64_t at) const {
    const Wanted job = wanted[number];
    const int64_t id = job.ids[at - firsts[number]];
    const uint32_t row = job.shard.row_of(id, job.padding);
    if (row == job.shard.rows) {
      addresses[at] = job.padding >= 0 && id == job.padding ? 0 : -1;
      return;
    }
    const OffloadedShard& shard = call.shards.all[job.place];
    const uint32_t line = find_line(shard, row);
    if (line == Miss::kNoLine) {
      addresses[at] = -2 - note_miss(job.place, row);
      return;
    }
    // A hot row has many ids, and only the first few of them write.
    uint32_t& stamp = stamp_of(shard, line);
    const uint32_t old = stamp, now = static_cast<uint32_t>(shard.counts->clock);
    if ((old & ~CacheSet::kChanged) != now) stamp = now | (old & CacheSet::kChanged);
    const OffloadedArray& values = shard.arrays[0];
    addresses[at] = reinterpret_cast<int64_t>(values.cached + line * values.row_bytes);
  }

  SHARDEMB_DEVICE int64_t note_miss(int32_t place, uint32_t row) const {
    const unsigned long long key = (place + 1ull) << 32 | row;
    const int64_t size = entries();
    for (int64_t entry = (mix64(key) >> 32) * size >> 32;;
         entry = entry + 1 < size ? entry + 1 : 0) {
      const unsigned long long seen = missed[entry] ? missed[entry] : claim(missed + entry, key);
      if (seen == 0) {
        const int64_t number = take(&tally->misses, 1);
        miss_of_entry[entry] = static_cast<int32_t>(number);
        misses[number] = {place, row, Miss::kNoLine, 0, nullptr};
      }
      if (seen == 0 || seen == key) return entry;
    }
  }
};

// It changes only stamps. The rows and tags change together, once nothing can fail any more.
struct ChooseLine : Fetching {
  SHARDEMB_DEVICE void operator()(int64_t number) const {
    if (number >= tally->misses) return;
    Miss& miss = misses[number];
    const OffloadedShard& shard = call.shards.all[miss.place];
    const OffloadedArray& values = shard.arrays[0];
    if (call.ahead && !values.pinned) return;  // the host only asks for its pages
    if (shard.set_count) take_oldest(shard, miss);
    if (call.ahead && miss.line == Miss::kNoLine) return;
    take(&shard.counts->misses, 1);
    take(&shard.counts->crossings, miss.replaced ? 2 : 1);
    if (miss.line != Miss::kNoLine || !values.pinned) return;
    const int64_t bytes = buffer_offset(shard, 1), at = take(&tally->buffer_bytes, bytes);
    if (at + bytes <= buffer_bytes) miss.buffer = buffers + at;
  }

  // A fetch ahead also spares the lines of the call before it, whose update is yet to come.
  SHARDEMB_DEVICE void take_oldest(const OffloadedShard& shard, Miss& miss) const {
    const uint32_t number = set_of(shard, miss.row);
    const auto now = static_cast<uint32_t>(shard.counts->clock);
    CacheSet& set = shard.sets[number];
    const volatile uint32_t* const stamps = set.stamps;
    while (true) {
      int oldest = -1;
      uint32_t most_age = 0, seen = 0;
      for (int way = 0; way < shard.ways; ++way) {
        const uint32_t stamp = stamps[way];
        uint32_t age = now - (stamp & ~CacheSet::kChanged);
        if (age && set.tags[way] == 0) age = UINT32_MAX;
        if (age <= most_age || (call.ahead && age == 2)) continue;
        oldest = way, most_age = age, seen = stamp;
      }
      if (oldest < 0) return;
      const uint32_t changed = seen & CacheSet::kChanged;
      if (atomicCAS(set.stamps + oldest, seen, now | changed) != seen) continue;
      miss.line = number * shard.ways + oldest;
      miss.replaced = changed ? set.tags[oldest] : 0;
      return;
    }
  }
};

struct AddressMiss : Fetching {
  SHARDEMB_DEVICE void operator()(int64_t at) const {
    if (at >= firsts[call.count] || addresses[at] > -2) return;
    const Miss miss = misses[miss_of_entry[-2 - addresses[at]]];
    const OffloadedShard& shard = call.shards.all[miss.place];
    const OffloadedArray& values = shard.arrays[0];
    const char* row = miss.buffer;
    if (miss.line != Miss::kNoLine) row = values.cached + miss.line * values.row_bytes;
    if (!row) {
      row = values.pinned + miss.row * values.row_bytes;
      take(&shard.counts->crossings, 1);
    }
    addresses[at] = reinterpret_cast<int64_t>(row);
  }
};

// `near` gets the row `from`, and if there is a row `back`, that gets what `near` had.
template <class Word>
SHARDEMB_DEVICE void swap_words(char* near, const char* from, char* back, int64_t bytes, int lane) {
  for (int64_t at = lane * sizeof(Word); at < bytes; at += kLanesPerMiss * sizeof(Word)) {
    const Word fresh = *reinterpret_cast<const Word*>(from + at);
    Word& own = *reinterpret_cast<Word*>(near + at);
    if (back) *reinterpret_cast<Word*>(back + at) = own;
    own = fresh;
  }
}

SHARDEMB_DEVICE void swap_row(char* near, const char* from, char* back, int64_t bytes, int lane) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(from) | bytes;
  if (bits % 16 == 0) return swap_words<uint4>(near, from, back, bytes, lane);
  if (bits % 4 == 0) return swap_words<uint32_t>(near, from, back, bytes, lane);
  swap_words<uint16_t>(near, from, back, bytes, lane);
}

__global__ void __launch_bounds__(kThreads, 2)
    swap_kernel(const OffloadedShard* shards, const Miss* misses, const int64_t* count) {
  const int lane = threadIdx.x % kLanesPerMiss;
  for (int64_t number = thread_index(blockIdx.x) / kLanesPerMiss; number < *count;
       number += gridDim.x * (kThreads / kLanesPerMiss)) {
    const Miss miss = misses[number];
    const OffloadedShard& shard = shards[miss.place];
    if (miss.line == Miss::kNoLine) {
      const OffloadedArray& values = shard.arrays[0];
      if (!values.pinned || !miss.buffer) continue;
      swap_row(miss.buffer, values.pinned + miss.row * values.row_bytes, nullptr, values.row_bytes,
               lane);
      continue;
    }
    for (int at = 0; at < shard.array_count; ++at) {
      const OffloadedArray array = shard.arrays[at];
      const auto home = [&](uint32_t row) {
        return array.pinned ? array.pinned + row * array.row_bytes
                            : miss.buffer + buffer_offset(shard, at);
      };
      swap_row(array.cached + miss.line * array.row_bytes, home(miss.row),
               miss.replaced ? home(miss.replaced - 1) : nullptr, array.row_bytes, lane);
    }
    if (lane > 0) continue;
    shard.sets[miss.line / shard.ways].tags[miss.line % shard.ways] = miss.row + 1;
    stamp_of(shard, miss.line) &= ~CacheSet::kChanged;
  }
}

// The touched rows of a reduction's offloaded shards, one shard after another.
struct Touching {
  Reduction call;
  Entries entries;
  RowAddresses* addresses;
  int32_t* firsts;
  Miss* misses;  // those on a disk. `line` is the number of the row's run
  int64_t* miss_count;

  SHARDEMB_DEVICE int32_t operator()(int32_t place) const { return firsts[place]; }
};

struct PlaceTouched : Touching {
  SHARDEMB_DEVICE int64_t operator()(int64_t place) const {
    if (place == call.offloaded.count) return 0;
    const int32_t shard = call.offloaded.all[place].shard;
    return call.reduces(shard) ? entries.shards[shard].runs : 0;
  }

  SHARDEMB_DEVICE void operator()(int64_t place, int64_t before, int64_t) const {
    firsts[place] = static_cast<int32_t>(before);
    if (place == 0) *miss_count = 0;
  }
};

struct FindTouched : Touching {
  SHARDEMB_DEVICE void operator()(int32_t place, int64_t at) const {
    const OffloadedShard& shard = call.offloaded.all[place];
    const auto run =
        static_cast<uint32_t>(entries.shards[shard.shard].first_run + at - firsts[place]);
    if (entries.touched && !entries.touched[run]) return;
    const uint32_t row =
        entries.run_keys[run] - static_cast<uint32_t>(call.shards[shard.shard].first_key);
    const uint32_t line = find_line(shard, row);
    const bool writes = call.options.epilogue >= Epilogue::Store, hit = line != Miss::kNoLine;
    if (!hit) take(&shard.counts->crossings, writes ? 2 : 1);
    if (hit && writes) stamp_of(shard, line) |= CacheSet::kChanged;
    if (!hit && !shard.arrays[0].pinned) {
      misses[take(miss_count, 1)] = {place, row, run, writes ? row + 1 : 0, nullptr};
      return;
    }
    for (int number = 0; number < shard.array_count; ++number) {
      const OffloadedArray& array = shard.arrays[number];
      addresses[run].of[number] =
          hit ? array.cached + line * array.row_bytes : array.pinned + row * array.row_bytes;
    }
  }
};

struct AddressBuffers : Touching {
  SHARDEMB_DEVICE void operator()(int64_t number) const {
    if (number >= *miss_count) return;
    const Miss miss = misses[number];
    const OffloadedShard& shard = call.offloaded.all[miss.place];
    for (int array = 0; array < shard.array_count; ++array) {
      addresses[miss.line].of[array] = miss.buffer + buffer_offset(shard, array);
    }
  }
};

// Enough for all the distinct pinned rows that a lookup can have, up to the limit.
int64_t buffer_bytes_for(const Fetch& call) {
  int64_t widest = 0, all = 0;
  for (int32_t place = 0; place < call.shards.count && !call.ahead; ++place) {
    const OffloadedShard& shard = call.shards.on_host[place];
    if (!shard.arrays[0].pinned) continue;
    widest = larger(widest, buffer_offset(shard, 1));
    all += shard.rows * buffer_offset(shard, 1);
  }
  return smaller(smaller(widest * call.most_ids, all), kMostBufferBytes);
}

}  // namespace

void launch_alone(Context& context, const FetchRows& step) {
  const Fetch& call = step.fetch;
  const int64_t most = call.most_ids, buffer_bytes = buffer_bytes_for(call);
  const Fetching work{call,
                      allocate<Wanted>(context, call.count),
                      allocate<int32_t>(context, call.count + 1),
                      allocate<int64_t>(context, most),
                      allocate<unsigned long long>(context, 2 * most),
                      allocate<int32_t>(context, 2 * most),
                      allocate<Miss>(context, most),
                      allocate<Tally>(context, 1),
                      allocate<char>(context, buffer_bytes),
                      buffer_bytes};
  run(context,
      in_order(each(call.shards.count, StartClocks{work}),
               scan<int64_t>(call.count + 1, PlaceAddresses{work}),
               each(2 * most, ClearMissed{work}), each_item(call.count, most, work, FindRow{work}),
               each(most, ChooseLine{work})));
  std::unique_ptr<DiskRows> disk;
  if (any_on_disk(call.shards)) {
    disk = std::make_unique<DiskRows>(context, call.shards, work.misses, &work.tally->misses);
    if (!call.ahead) disk->upload();
  }
  launch(context, swap_kernel, smaller<int64_t>(blocks_for(most * kLanesPerMiss), kMostSwapBlocks),
         call.shards.all, work.misses, &work.tally->misses);
  if (disk) disk->write_back();
  if (!call.ahead) run(context, each(most, AddressMiss{work}));
}

std::unique_ptr<DiskRows> find_touched_rows(Context& context, const Reduction& call,
                                            const Entries& entries, RowAddresses* addresses) {
  const int32_t shards = call.offloaded.count, most = call.most_entries;
  const bool on_disk = any_on_disk(call.offloaded);
  const Touching work{call,
                      entries,
                      addresses,
                      allocate<int32_t>(context, shards + 1),
                      allocate<Miss>(context, on_disk ? most : 0),
                      allocate<int64_t>(context, 1)};
  run(context, in_order(scan<int64_t>(shards + 1, PlaceTouched{work}),
                        each_item(shards, most, work, FindTouched{work})));
  if (!on_disk) return nullptr;
  auto disk = std::make_unique<DiskRows>(context, call.offloaded, work.misses, work.miss_count);
  disk->upload();
  run(context, each(most, AddressBuffers{work}));
  return disk;
}

}  // namespace shardemb::gpu
