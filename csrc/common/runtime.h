// What the bindings need of CUDA beside the kernels. cuda/runtime.cu defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardemb {

// A range of addresses on a GPU, and the memory behind it. The GPU must have finished with those
// addresses before it is destroyed.
struct DeviceMemory {
  uintptr_t address = 0;
  size_t size = 0;

  virtual ~DeviceMemory() = default;
};

struct Runtime {
  // At least `size` bytes on the current device, which is `device`. They start with the memory of
  // `smaller`, if there is one, so nothing is copied. Throws std::bad_alloc if the GPU is full.
  std::unique_ptr<DeviceMemory> (*map)(int device, size_t size, const DeviceMemory* smaller);

  // Tells the graph capture that a stream is in from all others. 0 if it is in none.
  uint64_t (*capture_id)(void* stream);

  // Lets a GPU reach some host memory at its own address, or throws. `unpin` waits for that GPU.
  void (*pin)(int device, void* memory, size_t size);
  void (*unpin)(int device, void* memory, size_t size);
};

}  // namespace shardemb

extern "C" __attribute__((visibility("default"))) const shardemb::Runtime* shardemb_cuda_runtime();
