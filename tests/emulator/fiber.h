// Stacks, and switching between them.
#pragma once

#if !defined(__x86_64__) || defined(EMULATOR_UCONTEXT)
#define EMULATOR_UCONTEXT 1
#include <ucontext.h>
#endif

namespace emulator {

// One that was never started stands for the caller's own stack.
class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must not return. Forgets any earlier state.
  void start(void (*entry)());
  // Suspends this fiber, which is the running one.
  void switch_to(Fiber& next);

 private:
  char* stack_ = nullptr;
#ifdef EMULATOR_UCONTEXT
  ucontext_t context_;
#else
  void* stack_pointer_ = nullptr;
#endif
};

}  // namespace emulator
