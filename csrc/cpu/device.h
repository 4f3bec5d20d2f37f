// The CPU as the engine's phases see it, for one instruction set.
#pragma once

#include "common/kernels.h"
#include "cpu/threads.h"

namespace shardemb::SHARDEMB_ISA {

struct Cpu {
  // How a loop over rows shares each one out.
  static constexpr int kLanesPerRow = 1, kColumnsPerLane = 16;

  Context& context;

  template <class T>
  T* allocate(int64_t count) const {
    return count ? static_cast<T*>(context.allocate(count * sizeof(T))) : nullptr;
  }

  // Each step is a loop of common/loops.h, or a kernel's work.
  template <class... Steps>
  void run(const Steps&... steps) const {
    (run_step(steps), ...);
  }

  static const char* upload(Context&, const std::vector<char>& bytes) { return bytes.data(); }
  static int64_t sorted_bytes(const Reduction&);
  static void tile_copy(Context&, const std::vector<Tile>&);
  static void initialize(Context&, DType, const InitializeJob&);
  static void sum_softmax(Context&, const SoftmaxJob&);
  static void softmax_gradient(Context&, const SoftmaxGradientJob&);
  static void select_best(Context&, const SelectJob&);
  static void count_better(Context&, const CountJob&);

 private:
  template <class Body>
  void run_step(const Each<Body>& loop) const {
    in_ranges(loop.count, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) loop.body(i);
    });
  }

  template <class Start, class Body>
  void run_step(const EachItem<Start, Body>& loop) const {
    if (loop.count == 0) return;
    in_ranges(loop.start(loop.groups), [&](int64_t i, int64_t last) {
      for (int32_t group = find_range(loop.groups, i, loop.start); i < last; ++group) {
        for (const int64_t end = smaller<int64_t>(loop.start(group + 1), last); i < end; ++i) {
          loop.body(group, i);
        }
      }
    });
  }

  template <class V, class Body>
  void run_step(const Scan<V, Body>& loop) const {
    V before{};
    for (int64_t i = 0; i < loop.count; ++i) {
      const V own = loop.body(i);
      loop.body(i, before, own);
      before = before + own;
    }
  }

  template <class First, class Rest>
  void run_step(const Then<First, Rest>& loops) const {
    run(loops.first, loops.rest);
  }

  void run_step(const Staging&) const;
  void dedup(const Staging&) const;  // a part of staging
  void run_step(const Jobs<CopyJob>&) const;
  void run_step(const Fetch&) const;
  void run_step(const Lookups&) const;
  void run_step(const WeightGradients&) const;
  void run_step(const Reduction&) const;
  void copy_rows(const Reduction&) const;  // for CopyOut and CopyBack
  void run_step(const UseSums&) const;

  template <class Body>
  static void in_ranges(int64_t count, const Body& body) {
    const int threads = threads_for(count * 16);
    if (threads == 1) return body(0, count);
    const int64_t tasks = 4 * threads, share = ceil_div(count, tasks);
    run_tasks(tasks, threads, [&](int64_t task) {
      body(smaller(task * share, count), smaller((task + 1) * share, count));
    });
  }
};

}  // namespace shardemb::SHARDEMB_ISA
