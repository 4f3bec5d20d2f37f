// Tables that are keyed by any int64. A hash of the key gives its *position*, which takes the place
// of a row's number when ids are sent to their owners. On the owner, a map gives its *slot*.
#pragma once

#include "common/random.h"

namespace shardemb {

// With so few bits, a GPU sorts the keys of 64 tables in one pass of 32 bits.
constexpr int kPositionBits = 26;

SHARDEMB_INLINE int64_t position_of(int64_t key) {
  return static_cast<int64_t>(mix64(static_cast<uint64_t>(key)) >> (64 - kPositionBits));
}

// One load of 16 bytes has both. No key is reserved, so it is the slot that marks a free entry.
struct alignas(16) MapEntry {
  int64_t key;
  unsigned long long slot_plus_one;
};

constexpr int32_t kNotStored = -1;
constexpr int32_t kNoEntry = -2;
constexpr int32_t kPaddingSlot = INT32_MAX;  // beyond any table's slots

// No key is reserved, so there is none that could mean "none".
struct PaddingKey {
  int64_t key;
  bool is_set;

  SHARDEMB_INLINE bool is(int64_t other) const { return is_set && other == key; }
};

// Open addressing with linear probing, at most two thirds full. A key's search starts at a group of
// four entries, which fill a cache line and are compared without a branch. Even at that load, about
// nine keys in ten are in their first group. Nothing is ever removed: after an eviction, which
// reads all keys anyway, the map is built anew.
struct KeyMap {
  static constexpr uint32_t kGroup = 4;

  MapEntry* entries;
  uint32_t size;  // a multiple of kGroup

  // From the bits of the hash that the position leaves out, since an owner's keys share those.
  SHARDEMB_INLINE uint32_t home(int64_t key) const {
    const auto hash = static_cast<uint32_t>(mix64(static_cast<uint64_t>(key)));
    return static_cast<uint32_t>(uint64_t{hash} * size >> 32) & -kGroup;
  }

  SHARDEMB_INLINE int32_t find(int64_t key) const {
    for (uint32_t at = home(key), left = size; left > 0; left -= kGroup) {
      unsigned long long found = 0;
      for (uint32_t i = 0; i < kGroup; ++i) {
        const MapEntry entry = entries[at + i];
        found |= entry.slot_plus_one & -static_cast<unsigned long long>(entry.key == key);
      }
      if (found) return static_cast<int32_t>((found - 1) & INT32_MAX);
      if (entries[at + kGroup - 1].slot_plus_one == 0) break;
      at = at + kGroup == size ? 0 : at + kGroup;
    }
    return kNotStored;
  }

  // For keys that are distinct and not there yet, so threads need only compete for free entries.
  SHARDEMB_INLINE void insert(int64_t key, int64_t slot) const {
    for (uint32_t at = home(key), left = size; left > 0; --left, at = at + 1 == size ? 0 : at + 1) {
      if (claim(&entries[at].slot_plus_one, slot + 1) != 0) continue;
      entries[at].key = key;
      return;
    }
  }

  // Before the key at place i of a list. A CPU thread goes through the list in order, and so can
  // have 16 misses in flight. A GPU has its other threads for that. The next group is fetched too,
  // since the one key in ten that needs it would otherwise cost as much as the nine others.
  template <class Keys>
  SHARDEMB_INLINE void look_ahead([[maybe_unused]] const Keys& keys, [[maybe_unused]] int64_t i,
                                  [[maybe_unused]] int64_t count) const {
#ifndef __CUDA_ARCH__
    if (i + 16 >= count) return;
    const MapEntry* const first = entries + home(keys[i + 16]);
    __builtin_prefetch(first);
    __builtin_prefetch(first + kGroup);
#endif
  }
};

// A key's initial row is the row of that number in a table of the same seed.
struct InitialRows {
  uint64_t seed;
  double std;

  SHARDEMB_INLINE uint64_t of(int64_t key) const { return row_key(seed, 0, key); }

  template <class T>
  SHARDEMB_INLINE T value(uint64_t row, int32_t column) const {
    return convert<T>(static_cast<Sum<T>>(std) * normal(row, column));
  }
};

// This rank's shard of a keyed table, in one call.
struct KeyedShard {
  KeyMap map;
  InitialRows initial;
  uint32_t slots;
  bool wanted;  // otherwise its jobs are left out
};

struct KeyedShards {
  const KeyedShard* by_table;  // null if no table is keyed
  bool initial;                // a key that is not stored reads as its initial row, not as zeros
};

// For each key of some gradients.
struct FoundKeys {
  int32_t* slots;  // or kNotStored; or kNoEntry if it touches nothing, and past the last key
  int32_t* tables;
  int32_t* uses;
  int64_t* keys;
};

// What decides whether a table stores a new key. By default, it stores all.
struct Admission {
  KeyMap waiting;
  const int64_t* counts;  // of each waiting key's uses
  int64_t slots, min_count;
};

// What becomes of a key that is not stored.
enum class Fate : int32_t { Stored, StoredAfterWaiting, KeepsWaiting, StartsWaiting };
constexpr int32_t kFates = 4;

// The entries of a FoundKeys whose keys are not stored. One entry stands for each distinct key.
struct NewKeys {
  int64_t* tally;  // the number of such entries, and then the distinct keys by table and fate
  int32_t* entries;
  int32_t* firsts;         // for each of those, the entry that stands for its key
  int32_t* groups;         // table * kFates + fate; or -1 if another entry stands for it
  int32_t* waiting_slots;  // or kNotStored
  int64_t* counts;         // of its uses, earlier ones included; or 0 if it gets stored
};

// For each of a table's slots, the step that last touched it.
struct Recency {
  int64_t* last_steps;
  int64_t slots, step;
};

}  // namespace shardemb
