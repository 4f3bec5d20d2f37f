// The GPU as the engine's phases see it.
#pragma once

#include "cuda/cache.h"
#include "cuda/copy.h"
#include "cuda/lookup.h"
#include "cuda/reduce.h"
#include "cuda/stage.h"
#include "cuda/sum_uses.h"
#include "cuda/weight_gradient.h"

namespace shardemb::gpu {

// The headers above turn each kernel's work into loops, which can then share a launch with the
// phase's own.
template <class Loops>
const Loops& loops_of(Context&, const Loops& loops) {
  return loops;
}

struct Gpu {
  static constexpr int kLanesPerRow = 8, kColumnsPerLane = 4;

  Context& context;

  template <class T>
  T* allocate(int64_t count) const {
    return gpu::allocate<T>(context, count);
  }

  template <class... Steps>
  void run(const Steps&... steps) const {
    gpu::run(context, in_order(loops_of(context, steps)...));
  }

  static constexpr auto upload = gpu::upload;
  static int64_t sorted_bytes(const Reduction& call) { return Entries(nullptr, call).bytes; }
  static void tile_copy(Context&, const std::vector<Tile>&);
  static void initialize(Context&, DType, const InitializeJob&);
  static void sum_softmax(Context&, const SoftmaxJob&);
  static void softmax_gradient(Context&, const SoftmaxGradientJob&);
  static void select_best(Context&, const SelectJob&);
  static void count_better(Context&, const CountJob&);
};

}  // namespace shardemb::gpu
