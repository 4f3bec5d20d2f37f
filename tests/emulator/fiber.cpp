#include "fiber.h"

#include <sys/mman.h>

#include <cstddef>
#include <new>

// Null unless AddressSanitizer is loaded.
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;

char* new_stack() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
  return static_cast<char*>(memory) + kGuardBytes;
}

// Stacks whose tops lay at one offset in their pages would evict each other from the cache.
size_t staggered_size() {
  static size_t stacks = 0;
  return kStackBytes - stacks++ % 64 * 320;
}

}  // namespace

#ifndef EMULATOR_UCONTEXT
// swapcontext makes a system call for the signal mask, which takes far longer than this.
extern "C" void emulator_switch_stacks(void** save, void* restore);
asm(R"(
  .pushsection .text
  .type emulator_switch_stacks, @function
emulator_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
#endif

void Fiber::start(void (*entry)()) {
  if (!stack_) stack_ = new_stack();
  // Frames that a fault abandoned still have their red zones.
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack_, kStackBytes);
#ifdef EMULATOR_UCONTEXT
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack_;
  context_.uc_stack.ss_size = staggered_size();
  context_.uc_link = nullptr;
  makecontext(&context_, entry, 0);
#else
  // From the top: a null return address for `entry`, `entry` itself, and six saved registers.
  void** top = reinterpret_cast<void**>(stack_ + staggered_size());
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = top - 8;
#endif
}

void Fiber::switch_to(Fiber& next) {
#ifdef EMULATOR_UCONTEXT
  swapcontext(&context_, &next.context_);
#else
  emulator_switch_stacks(&stack_pointer_, next.stack_pointer_);
#endif
}

}  // namespace emulator
