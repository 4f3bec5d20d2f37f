// The way back from an id to its bag, for kernels that give each id a thread.
#pragma once

#include "cuda/launch.h"

namespace shardemb::gpu {

struct Bag {
  int32_t index, begin, end;

  SHARDEMB_DEVICE bool holds(int32_t position) const { return begin <= position && position < end; }
};

// The bag that holds `position`, if any does. `bounds.bound(i)` is read for i in [0, bags] only.
template <class Bounds>
SHARDEMB_DEVICE Bag find_bag(const Bounds& bounds, int32_t bags, int32_t position) {
  if (bags == 0) return {};
  int32_t low = 0;
  for (int32_t span = bags; span > 1; span -= span / 2) {
    low += bounds.bound(low + span / 2) <= position ? span / 2 : 0;
  }
  return {low, bounds.bound(low), bounds.bound(low + 1)};
}

// Bags often have one length, and then a guess saves a chain of dependent loads.
SHARDEMB_DEVICE Bag find_bag(const Bags& bags, int32_t position) {
  if (!bags.offsets) return {position, position, position + 1};
  if (bags.size == 0) return {};
  const auto guess = static_cast<int32_t>(int64_t{position} * bags.size / bags.id_count);
  const Bag bag{guess, bags.bound(guess), bags.bound(guess + 1)};
  return bag.holds(position) ? bag : find_bag(bags, bags.size, position);
}

}  // namespace shardemb::gpu
