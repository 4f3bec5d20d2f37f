// Runs a grid on the calling thread: one block at a time, one fiber for each CUDA thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {

struct dim3 {
  uint32_t x, y, z;

  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// The running thread's number in its block; -1 in host code.
inline int running_thread = -1;
inline int lane() { return running_thread % 32; }

// False after a fault.
bool run_grid(dim3 grid, dim3 block, size_t parameter_bytes, const std::function<void()>& kernel);
const char* last_fault();

// The rest is for kernels. Threads that meet must do so at the same source line.

// Ends the launch.
[[noreturn]] void fault(const std::string& message);

// Waits for every thread of the block that hasn't returned, and tells whether any voted yes.
bool meet_block(bool vote, int line);

struct Exchanged {
  uint64_t value;   // the source lane's
  uint32_t ballot;  // the lanes whose values aren't 0
};
Exchanged meet_warp(uint32_t mask, uint64_t value, int source, int line);

}  // namespace emulator
