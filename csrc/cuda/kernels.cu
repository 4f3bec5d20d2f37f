#include "cuda/ops.h"

const shardemb::Kernels* shardemb_cuda_kernels() {
  namespace gpu = shardemb::gpu;
  static const shardemb::Kernels kernels{gpu::bucket, gpu::lookup,    gpu::weight_gradient,
                                         gpu::reduce, gpu::tile_copy, gpu::initialize};
  return &kernels;
}
