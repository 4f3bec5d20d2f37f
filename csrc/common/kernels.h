// The interface between the bindings and a set of kernels. It knows nothing of torch.
#pragma once

#include <cstddef>
#include <vector>

#include "common/bucket.h"
#include "common/jobs.h"
#include "common/reduce.h"
#include "common/tile.h"

namespace shardemb {

class Context {
 public:
  // The CUDA stream to launch on. Its device is the current one.
  virtual void* stream() const = 0;
  // Uninitialised memory on the call's device, for the kernels of this call alone.
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Context() = default;
};

// A DType argument is that of all the call's shards. Lists are never empty, and neither are shards,
// tiles, a LookupJob's bags, or the ids of a WeightGradientJob or GradientJob. A call has fewer
// than 2^31 ids.
struct Kernels {
  void (*bucket)(Context&, const std::vector<BucketJob>&, const Staging&);
  void (*lookup)(Context&, DType, const std::vector<LookupJob>&);
  void (*weight_gradient)(Context&, DType, const std::vector<WeightGradientJob>&);
  // The jobs are in shard order, and every shard has some.
  void (*reduce)(Context&, DType, const std::vector<ReduceShard>&, const std::vector<GradientJob>&,
                 const ReduceOptions&);
  void (*tile_copy)(Context&, const std::vector<Tile>&);
  void (*initialize)(Context&, DType, const std::vector<InitializeJob>&);
};

}  // namespace shardemb

// Defined by cuda/kernels.cu. C linkage lets the tests load the same kernels built for the host.
extern "C" __attribute__((visibility("default"))) const shardemb::Kernels* shardemb_cuda_kernels();
