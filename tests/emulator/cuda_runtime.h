// Stands in for the toolkit's header, so that a host compiler can build a .cu file unchanged.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __builtin_assume(condition)
// Blocks run one after another.
#define __shared__ static
// Written between a parameter's type and its name, this saves each thread a copy, as on a GPU.
#define __grid_constant__ &
#ifdef EMULATOR_COUNTING
// An access is told from others by its instruction's address.
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using emulator::blockDim;
using emulator::blockIdx;
using emulator::dim3;
using emulator::gridDim;
using emulator::threadIdx;

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulator::meet_block(vote != 0, line);
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::meet_block(false, line); }

template <class T>
T __shfl_sync(uint32_t mask, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const int source = emulator::lane() / width * width + lane % width;
  bits = emulator::meet_warp(mask, bits, source, line).value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, emulator::lane() ^ distance, 32, line);
}

inline uint32_t __ballot_sync(uint32_t mask, int vote, int line = __builtin_LINE()) {
  return emulator::meet_warp(mask, vote != 0, emulator::lane(), line).ballot;
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }

// A thread runs undisturbed until it meets others, so these need no lock.
template <class T>
T atomicCAS(T* address, T expected, T value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T atomicMin(T* address, T value) {
  return std::exchange(*address, value < *address ? value : *address);
}

template <class T>
__forceinline__ T __ldg(const T* address) {
  return *address;
}

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure, cudaErrorMemoryAllocation };

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : emulator::last_fault();
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                                   cudaStream_t) {
  memcpy(to, from, size);
  return cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

constexpr int cudaHostRegisterPortable = 1, cudaHostRegisterMapped = 2;
cudaError_t cudaHostRegister(void* memory, size_t size, int flags);
cudaError_t cudaHostUnregister(void* memory);
cudaError_t cudaHostGetDevicePointer(void** reached, void* memory, int flags);

constexpr int cudaEnableDefault = 0;
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, int version, int);

// The simulated device gives a stream the number of its capture for an address.
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
inline cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id) {
  *status = stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  *id = reinterpret_cast<uintptr_t>(stream);
  return cudaSuccess;
}

namespace emulator {

template <class... Parameters, size_t... kIndices>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<kIndices...>) {
  kernel(*static_cast<std::decay_t<Parameters>*>(arguments[kIndices])...);
}

}  // namespace emulator

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  static_assert((std::is_trivially_copyable_v<std::decay_t<Parameters>> && ...));
  size_t bytes = 0;
  ((bytes += -bytes % alignof(Parameters) + sizeof(Parameters)), ...);
  const bool ran = emulator::run_grid(grid, block, bytes, [&] {
    emulator::call(kernel, arguments, std::index_sequence_for<Parameters...>());
  });
  return ran ? cudaSuccess : cudaErrorLaunchFailure;
}
