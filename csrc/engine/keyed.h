// The phases on keyed tables. A job's keys are replaced with their slots, and the ordinary kernels
// then run it. They pass over keys that are not stored, which a second kernel makes up for.
#pragma once

#include "common/kernels.h"

namespace shardemb {

// Where a job counts its keys that are not stored.
struct UnknownKeys {
  int64_t* count;             // or null
  const int32_t* first_uses;  // null if each key is one use

  SHARDEMB_INLINE void add(int64_t key) const {
    if (count)
      add_atomically(count, first_uses ? int64_t{first_uses[key + 1]} - first_uses[key] : 1);
  }
};

// The keys of one job.
struct KeyList {
  Integers keys;  // absent if the job's table is not keyed
  PaddingKey padding;
  int32_t table, first_column;
  bool is_repeat;        // as its Gradient is
  const int32_t* known;  // their slots, if the lookup has found them and they still hold
  UnknownKeys unknown;
};

// The slots of all jobs' keys, one job after another.
struct Slots {
  const KeyList* lists;
  int32_t jobs, most;  // both 0 if no table is keyed
  int32_t* firsts;     // of each job, and the end of the last
  int32_t* all;

  SHARDEMB_INLINE int32_t operator()(int32_t job) const { return firsts[job]; }
};

// `room` gets `firsts` and then `all`. Without it, they last only for the call.
template <class Device>
Slots allocate_slots(const Device& device, const KeyList* lists, int32_t jobs, int32_t most,
                     int32_t* room) {
  if (!lists) return {};
  if (!room) room = device.template allocate<int32_t>(int64_t{jobs} + 1 + most);
  return {lists, jobs, most, room, room + jobs + 1};
}

// A prefix sum, which gives each keyed job a range of the slots in the place of its keys.
template <class Job>
struct PlaceSlots {
  Job* jobs;
  Slots slots;

  SHARDEMB_INLINE int64_t operator()(int64_t number) const {
    return number < slots.jobs && slots.lists[number].keys ? jobs[number].bags.id_count : 0;
  }

  SHARDEMB_INLINE void operator()(int64_t number, int64_t before, int64_t own) const {
    const int32_t first = slots.firsts[number] =
        static_cast<int32_t>(smaller<int64_t>(before, slots.most));
    if (own == 0) return;
    Bags& bags = jobs[number].bags;
    bags.ids = {slots.all + first, false};
    bags.padding = slots.lists[number].padding.is_set ? kPaddingSlot : -1;
    // Only a damaged message has more keys than its header told.
    if (before + own <= slots.most) return;
    bags.size = 0;
    bags.id_count = slots.most - first;
  }
};

struct FindKey {
  Slots slots;
  const KeyedShard* by_table;

  SHARDEMB_INLINE void operator()(int32_t job, int64_t at) const {
    const KeyList& list = slots.lists[job];
    const Integers keys = list.keys;
    const KeyMap map = by_table[list.table].map;
    const int32_t first = slots.firsts[job];
    map.look_ahead(keys, at - first, slots.firsts[job + 1] - first);
    const int64_t key = keys[at - first];
    const int32_t slot = slots.all[at] = list.padding.is(key) ? kPaddingSlot : map.find(key);
    if (slot == kNotStored) list.unknown.add(at - first);
  }
};

template <class Job>
auto find_keys(Job* jobs, const Slots& slots, const KeyedShard* by_table) {
  return in_order(scan<int64_t>(slots.lists ? slots.jobs + 1 : 0, PlaceSlots<Job>{jobs, slots}),
                  each_item(slots.jobs, slots.most, slots, FindKey{slots, by_table}));
}

SHARDEMB_INLINE int32_t bag_at(const Bags& bags, int32_t position) {
  if (!bags.offsets) return position;
  return find_range(bags.size, position, [&](int32_t bag) { return bags.bound(bag); });
}

// N columns of a bag's sum, in the lookup's order, with the initial rows of keys that aren't
// stored.
template <class T, int N>
SHARDEMB_INLINE void sum_with_initial_rows(const LookupJob& job, const KeyList& list,
                                           const InitialRows& initial, int32_t bag,
                                           int32_t column) {
  using S = Sum<T>;
  const Bags& bags = job.bags;
  const int32_t begin = bags.bound(bag), end = bags.bound(bag + 1);
  const int32_t count = smaller(N, job.shard.width - column);
  S sums[N] = {};
  for (int32_t i = begin; i < end; ++i) {
    const S weight = bags.weights ? static_cast<S>(bags.weights[i]) : 1;
    if (const char* const row = job.shard.address_of(bags.ids[i], -1, job.stride * sizeof(T))) {
      const T* const values = reinterpret_cast<const T*>(row) + column;
      for (int k = 0; k < N; ++k) sums[k] += k < count ? weight * convert<S>(values[k]) : 0;
      continue;
    }
    if (list.padding.is(list.keys[i])) continue;
    const uint64_t drawn = initial.of(list.keys[i]);
    const int32_t first = list.first_column + column;
    for (int k = 0; k < N; ++k) sums[k] += weight * convert<S>(initial.value<T>(drawn, first + k));
  }
  const auto divisor = static_cast<S>(bags.divisor(begin, end));
  with_float_type(job.out.dtype, [&](auto type) {
    auto* const out = static_cast<decltype(type)*>(job.out.data) + bag * job.out.stride + column;
    for (int k = 0; k < N; ++k) {
      if (k < count) out[k] = convert<decltype(type)>(sums[k] / divisor);
    }
  });
}

// After the lookup: the first key of a bag that is not stored has the whole bag summed again.
template <class Device>
void add_initial_rows(const Device& device, const LookupJob* jobs, const Slots& slots,
                      const KeyedShard* by_table) {
  constexpr int64_t kLanes = Device::kLanesPerRow;
  const auto add = each_item(
      slots.jobs, slots.most * kLanes,
      SHARDEMB_LAMBDA(int32_t job) { return slots.firsts[job] * kLanes; },
      SHARDEMB_LAMBDA(int32_t number, int64_t item) {
        constexpr int kColumns = Device::kColumnsPerLane;
        if (slots.all[item / kLanes] != kNotStored) return;
        const LookupJob& job = jobs[number];
        const auto position = static_cast<int32_t>(item / kLanes) - slots.firsts[number];
        const int32_t bag = bag_at(job.bags, position);
        if (bag >= job.bags.size) return;
        for (int32_t i = position - 1, begin = job.bags.bound(bag); i >= begin; --i) {
          if (job.bags.ids[i] == kNotStored) return;
        }
        const KeyList& list = slots.lists[number];
        for (auto column = static_cast<int32_t>(item % kLanes) * kColumns; column < job.shard.width;
             column += kLanes * kColumns) {
          with_float_type(job.type, [&](auto type) {
            sum_with_initial_rows<decltype(type), kColumns>(job, list, by_table[list.table].initial,
                                                            bag, column);
          });
        }
      });
  device.run(add);
}

// After the gradient of the weights: the dot products of keys that aren't stored.
template <class Device>
void add_initial_dots(const Device& device, const WeightGradientJob* jobs, const Slots& slots,
                      const KeyedShard* by_table) {
  const auto add = each_item(
      slots.jobs, slots.most, slots, SHARDEMB_LAMBDA(int32_t number, int64_t at) {
        if (slots.all[at] != kNotStored) return;
        const WeightGradientJob& job = jobs[number];
        const KeyList& list = slots.lists[number];
        const InitialRows initial = by_table[list.table].initial;
        const auto position = static_cast<int32_t>(at) - slots.firsts[number];
        const int64_t bag = bag_at(job.bags, position);
        if (bag >= job.bags.size) return;
        const uint64_t drawn = initial.of(list.keys[position]);
        double sum = 0;
        for (int32_t column = 0; column < job.shard.width; ++column) {
          double value, gradient;
          with_float_type(job.type, [&](auto type) {
            value =
                convert<double>(initial.value<decltype(type)>(drawn, list.first_column + column));
          });
          with_float_type(job.gradient.dtype, [&](auto type) {
            const auto* const rows = static_cast<const decltype(type)*>(job.gradient.data);
            gradient = convert<double>(rows[bag * job.gradient.stride + column]);
          });
          sum += value * gradient;
        }
        job.out.set(position, sum);
      });
  device.run(add);
}

// What `find_keys` left in `room` for one of a lookup's jobs. The gradient's jobs are numbered
// alike, but a rank's own ids may take a job in one that the other doesn't have.
SHARDEMB_INLINE const int32_t* known_slots(Bytes room, int32_t jobs, int32_t job, int32_t keys) {
  const int32_t* const firsts = room.array<int32_t>(0, int64_t{jobs} + 1);
  if (!firsts || firsts[job + 1] - firsts[job] != keys) return nullptr;
  return room.array<int32_t>(4 * (int64_t{jobs} + 1 + firsts[job]), keys);
}

// Copies all of a reduction's jobs to `jobs`, where those of keyed tables get slots for their keys.
template <class Device>
void find_slots(Context& context, const Reduction& call, const TableInfo* tables,
                const KeyedShard* keyed, const Bytes* looked_up, GradientJob* jobs,
                const FoundKeys& out) {
  const Device device{context};
  const int32_t count = call.job_count;
  KeyList* const lists = device.template allocate<KeyList>(count);
  const auto list_jobs = each(
      count, SHARDEMB_LAMBDA(int64_t number) {
        const int32_t gradient = find_range(
            call.gradient_count, number, [&](int32_t at) { return call.gradients[at].first_job; });
        const Gradient& own = call.gradients[gradient];
        const int32_t place = static_cast<int32_t>(number) - own.first_job;
        const GradientJob* const job = call.job(gradient, place);
        jobs[number] = GradientJob{};
        lists[number] = KeyList{};
        if (!job) return;
        const int32_t table = call.shards[job->shard].table;
        if (tables[table].keyed && !keyed[table].wanted) return;
        jobs[number] = *job;
        if (!tables[table].keyed) return;
        lists[number] = {job->bags.ids,
                         tables[table].padding,
                         table,
                         0,
                         own.is_repeat,
                         known_slots(looked_up[gradient], own.count, place, job->bags.id_count),
                         {}};
      });
  const int32_t most = call.most_entries;
  const Slots slots{lists, count, most, device.template allocate<int32_t>(count + 1), out.slots};
  const auto find = each_item(
      count + 1, most,
      SHARDEMB_LAMBDA(int32_t job) { return job > count ? most : slots.firsts[job]; },
      SHARDEMB_LAMBDA(int32_t job, int64_t at) {
        if (job == count) {
          out.slots[at] = kNoEntry;
          return;
        }
        const KeyList list = lists[job];
        const KeyMap map = keyed[list.table].map;
        const int32_t first = slots.firsts[job];
        const Reals touched = jobs[job].touched;
        if (!list.known) map.look_ahead(list.keys, at - first, slots.firsts[job + 1] - first);
        const int64_t key = list.keys[at - first];
        const double uses = touched ? touched[at - first] : 1;
        out.slots[at] = list.padding.is(key) ? kPaddingSlot
                        : !(uses > 0)        ? kNoEntry
                        : list.known         ? list.known[at - first]
                                             : map.find(key);
        out.tables[at] = list.table;
        out.uses[at] =
            uses > 0 && !list.is_repeat ? static_cast<int32_t>(smaller(uses, 0x1p30)) : 0;
        out.keys[at] = key;
      });
  device.run(list_jobs, scan<int64_t>(count + 1, PlaceSlots<GradientJob>{jobs, slots}), find);
}

template <class Device>
void touch_slots(Context& context, const FoundKeys& found, int64_t count, const Recency* by_table,
                 int32_t tables) {
  Device{context}.run(each(
      count, SHARDEMB_LAMBDA(int64_t at) {
        const int32_t slot = found.slots[at];
        if (slot < 0 || found.tables[at] < 0 || found.tables[at] >= tables) return;
        const Recency& table = by_table[found.tables[at]];
        if (slot < table.slots) table.last_steps[slot] = table.step;
      }));
}

template <class Device>
void place_keys(Context& context, const int64_t* keys, int64_t count, int64_t* positions) {
  Device{context}.run(
      each(count, SHARDEMB_LAMBDA(int64_t i) { positions[i] = position_of(keys[i]); }));
}

template <class Device>
void find_in_map(Context& context, KeyMap map, const int64_t* keys, int64_t count, int64_t* slots) {
  Device{context}.run(each(
      count, SHARDEMB_LAMBDA(int64_t i) {
        map.look_ahead(keys, i, count);
        slots[i] = map.find(keys[i]);
      }));
}

template <class Device>
void insert_keys(Context& context, KeyMap map, const int64_t* keys, int64_t count,
                 int64_t first_slot) {
  Device{context}.run(each(
      count, SHARDEMB_LAMBDA(int64_t i) {
        map.look_ahead(keys, i, count);
        map.insert(keys[i], first_slot + i);
      }));
}

template <class Device>
void initialize_keys(Context& context, DType type, const Shard& rows, int32_t first_column,
                     const int64_t* keys, InitialRows initial) {
  constexpr int64_t kLanes = Device::kLanesPerRow;
  Device{context}.run(each(
      rows.rows * kLanes, SHARDEMB_LAMBDA(int64_t item) {
        constexpr int kColumns = Device::kColumnsPerLane;
        const uint64_t drawn = initial.of(keys[item / kLanes]);
        with_float_type(type, [&](auto value) {
          using T = decltype(value);
          T* const row = static_cast<T*>(rows.values) + item / kLanes * rows.width;
          for (auto first = static_cast<int32_t>(item % kLanes) * kColumns; first < rows.width;
               first += kLanes * kColumns) {
            for (int32_t k = first, end = smaller(first + kColumns, rows.width); k < end; ++k) {
              row[k] = initial.value<T>(drawn, first_column + k);
            }
          }
        });
      }));
}

}  // namespace shardemb
