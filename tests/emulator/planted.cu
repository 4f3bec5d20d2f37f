// Kernels that test the emulator. Each can run with a planted fault, or as its correct twin.
#include <map>
#include <vector>

#include "cuda/launch.h"

namespace {

using shardemb::gpu::check;
constexpr int kThreads = 64;
std::string message;

template <class... Parameters>
void run(void (*kernel)(Parameters...), dim3 grid, std::decay_t<Parameters>... arguments) {
  void* addresses[] = {&arguments...};
  check(cudaLaunchKernel(kernel, grid, dim3(kThreads), addresses, 0, nullptr));
}

void expect(bool right) {
  if (!right) throw std::runtime_error("wrong result");
}

__global__ void number_kernel(uint32_t* out, uint32_t count) {
  if (threadIdx.x < count) out[threadIdx.x] = threadIdx.x;
}

void out_of_bounds(bool planted) {
  std::vector<uint32_t> out(50);
  run(number_kernel, 1, out.data(), planted ? 51 : 50);
  expect(out[49] == 49);
}

__global__ void wide_load_kernel(const uint32_t* from, uint32_t* out) {
  const uint4 word = *reinterpret_cast<const uint4*>(from);
  *out = word.x + word.y + word.z + word.w;
}

void misaligned(bool planted) {
  alignas(16) const uint32_t from[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  uint32_t out = 0;
  run(wide_load_kernel, 1, from + (planted ? 2 : 4), &out);
  expect(out == 4);
}

// The first half of each warp sums its thread numbers, and takes a vote.
__global__ void half_warp_kernel(uint32_t mask, int first_distance, uint32_t* out) {
  if (threadIdx.x % 32 < 16) {
    uint32_t sum = threadIdx.x;
    for (int distance = first_distance; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(mask, sum, distance);
    }
    out[threadIdx.x] = sum;
    out[threadIdx.x + 16] = __ballot_sync(mask, threadIdx.x % 2);
  }
  __syncthreads();
}

void half_warps(uint32_t mask, int first_distance) {
  uint32_t out[kThreads];
  run(half_warp_kernel, 1, mask, first_distance, out);
  expect(out[1] == 120 && out[33] == 120 + 16 * 32 && out[16] == 0xaaaa && out[63] == 0xaaaa);
}

void divergent_shuffle(bool planted) { half_warps(planted ? ~0u : 0xffffu, 8); }
void shuffle_from_outside(bool planted) { half_warps(0xffffu, planted ? 16 : 8); }

__global__ void count_blocks_kernel(uint32_t* count) { *count += threadIdx.x == 0; }

void count_blocks(dim3 grid) {
  uint32_t count = 0;
  run(count_blocks_kernel, grid, &count);
  expect(count == grid.x * grid.y);
}

void tall_grid(bool planted) { count_blocks(dim3(1, planted ? 65536 : 65535)); }
void empty_grid(bool planted) { count_blocks(planted ? 0 : 1); }

// In the order of their numbers, the threads would get this right without the barrier.
__global__ void neighbour_kernel(bool barrier, uint32_t* out) {
  __shared__ uint32_t marks[kThreads];
  marks[threadIdx.x] = blockIdx.x;
  if (barrier) __syncthreads();
  *out += marks[threadIdx.x - (threadIdx.x > 0)] == blockIdx.x;
}

void missing_barrier(bool planted) {
  uint32_t right = 0;
  run(neighbour_kernel, 2, !planted, &right);
  expect(right == 2 * kThreads);
}

__global__ void two_barriers_kernel(uint32_t split, uint32_t* out) {
  if (threadIdx.x < split) {
    __syncthreads();
  } else {
    *out = __syncthreads_or(threadIdx.x == 40);
  }
}

void divergent_barrier(bool planted) {
  uint32_t out = 0;
  run(two_barriers_kernel, 1, planted ? 32 : 0, &out);
  expect(out == 1);
}

// In the order of their numbers, the blocks would get this right in one launch.
__global__ void chain_kernel(uint32_t first, uint32_t* links) {
  if (threadIdx.x == 0) links[first + blockIdx.x + 1] = links[first + blockIdx.x] + 1;
}

void block_order(bool planted) {
  uint32_t links[33] = {};
  const uint32_t blocks = planted ? 32 : 1;
  for (uint32_t first = 0; first < 32; first += blocks) run(chain_kernel, blocks, first, links);
  expect(links[32] == 32);
}

template <int kBytes>
struct Bytes {
  char items[kBytes];
};

template <int kBytes>
__global__ void last_byte_kernel(char* out, const Bytes<kBytes> __grid_constant__ bytes) {
  *out = bytes.items[kBytes - 1];
}

template <int kBytes>
void pass_bytes() {
  Bytes<kBytes> bytes{};
  char out = 0;
  bytes.items[kBytes - 1] = 7;
  run(last_byte_kernel<kBytes>, 1, &out, bytes);
  expect(out == 7);
}

void large_parameters(bool planted) { planted ? pass_bytes<32757>() : pass_bytes<32756>(); }

__global__ void strided_kernel(uint32_t* out, uint32_t stride, uint32_t lanes, uint32_t turns) {
  if (threadIdx.x % 32 >= lanes) return;
  for (uint32_t turn = 0; turn < turns; ++turn) out[(turn * kThreads + threadIdx.x) * stride] = 1;
}

}  // namespace

// Returns what went wrong, or null.
EMULATOR_EXPORT const char* emulator_run_case(const char* name, bool planted) {
  const std::map<std::string, void (*)(bool)> cases = {
      {"out_of_bounds", out_of_bounds},
      {"misaligned", misaligned},
      {"divergent_shuffle", divergent_shuffle},
      {"shuffle_from_outside", shuffle_from_outside},
      {"tall_grid", tall_grid},
      {"empty_grid", empty_grid},
      {"missing_barrier", missing_barrier},
      {"divergent_barrier", divergent_barrier},
      {"block_order", block_order},
      {"large_parameters", large_parameters}};
  try {
    cases.at(name)(planted);
  } catch (const std::runtime_error& error) {
    message = error.what();
    return message.c_str();
  }
  return nullptr;
}

// Accesses whose counts are known, from two warps.
EMULATOR_EXPORT void emulator_write_strided(uint32_t* out, int stride, int lanes, int turns) {
  run(strided_kernel, 1, out, stride, lanes, turns);
}
