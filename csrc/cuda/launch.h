// Launching kernels, and memory for them. Nothing here waits for the device or reads host memory
// after it returns, so an op can be captured in a CUDA graph unless it needs disk.h.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/kernels.h"

#define SHARDEMB_DEVICE __device__ __forceinline__

namespace shardemb::gpu {

constexpr int kThreads = 256;  // in every block
constexpr int kWarp = 32;

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  const std::string reason = cudaGetErrorString(error);
  cudaGetLastError();  // or CUB would report it again in the next call
  throw std::runtime_error("shardemb: a CUDA kernel could not run: " + reason);
}

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream());
}

template <class T>
T* allocate(Context& context, int64_t count) {
  return count ? static_cast<T*>(context.allocate(count * sizeof(T))) : nullptr;
}

SHARDEMB_INLINE int64_t blocks_for(int64_t threads) { return ceil_div(threads, kThreads); }

SHARDEMB_DEVICE int64_t thread_index(int64_t block) { return block * kThreads + threadIdx.x; }

void send_waiting_upload(Context& context);

// The arguments take the kernel's own parameter types: the runtime copies their bytes.
template <class... Parameters>
void launch(Context& context, void (*kernel)(Parameters...), int64_t blocks,
            const std::decay_t<Parameters>&... arguments) {
  if (blocks > INT32_MAX) throw std::runtime_error("shardemb: too much work for one CUDA launch");
  send_waiting_upload(context);
  void* addresses[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  check(cudaLaunchKernel(kernel, dim3(static_cast<uint32_t>(blocks)), dim3(kThreads), addresses, 0,
                         stream_of(context)));
}

}  // namespace shardemb::gpu
