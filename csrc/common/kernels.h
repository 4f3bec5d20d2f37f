// The interface between the bindings and a device's code. It knows nothing of torch.
#pragma once

#include <cstddef>
#include <vector>

#include "common/loops.h"
#include "common/tile.h"
#include "engine/phases.h"

namespace shardemb {

// common/scores.h defines these.
struct SoftmaxJob;
struct SoftmaxGradientJob;
struct SelectJob;
struct CountJob;

struct Upload {
  const void* from;
  void* to;
  size_t size;
};

class Context {
 public:
  // Bytes that a GPU has yet to be sent, with the call's next launch.
  Upload waiting{};

  // The CUDA stream to launch on. Its device is the current one.
  virtual void* stream() const = 0;
  // Uninitialised memory on the call's device, for the kernels of this call alone.
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Context() = default;
};

// engine/phases.h describes these. A call has fewer than 2^31 ids.
struct Kernels {
  // The same bytes on the device, for as long as the call lasts and `bytes` does.
  const char* (*upload)(Context&, const std::vector<char>& bytes);

  void (*stage)(Context&, const Requests&, const StageArguments&);
  void (*pack_ids)(Context&, const Requests&, int32_t segments, int64_t tag, const Exchange&);
  void (*check_peers)(Context&, const Route&, const PeerCheck&);
  void (*count_entries)(Context&, const Requests&, const Incoming&, int64_t* by_shard);
  void (*serve)(Context&, const Requests&, const Incoming&, const ServeArguments&);
  void (*fetch_ahead)(Context&, const Requests&, const Incoming&, const Tables&);
  void (*assemble)(Context&, const Requests&, const Output*, int64_t output_bytes,
                   const Exchange& rows);

  void (*pack_gradients)(Context&, const Requests&, int32_t segments, bool deduped,
                         const Backward&);
  void (*find_used)(Context&, const Route&, const Incoming&, const Exchange& gradients,
                    int64_t* by_feature);
  void (*serve_dots)(Context&, const Requests&, const Incoming&, const Backward&, const Tables&,
                     const Exchange& dots, Reals out);
  void (*assemble_dots)(Context&, const Requests&, Bytes dots, Reals out);
  void (*list_gradients)(Context&, const Requests&, const Incoming&, const Backward&,
                         const ListArguments&);
  void (*list_replica_sums)(Context&, const Shards&, Reals sums, GradientJob*);
  void (*copy_jobs)(Context&, const GradientJob* from, int32_t count, GradientJob* to);

  int64_t (*sorted_bytes)(const Reduction&);
  void (*reduce)(Context&, const Reduction&);
  void (*pack_columns)(Context&, const ColumnSums&);
  void (*sum_columns)(Context&, const ColumnSums&);

  void (*find_slots)(Context&, const Reduction&, const TableInfo*, const KeyedShard* by_table,
                     const Bytes* looked_up, GradientJob* out_jobs, const FoundKeys&);
  void (*list_new_keys)(Context&, const FoundKeys&, int32_t count, const Admission* by_table,
                        int32_t tables, const NewKeys&);
  void (*touch_slots)(Context&, const FoundKeys&, int64_t count, const Recency* by_table,
                      int32_t tables);
  void (*place_keys)(Context&, const int64_t* keys, int64_t count, int64_t* positions);
  void (*find_in_map)(Context&, KeyMap, const int64_t* keys, int64_t count, int64_t* slots);
  void (*insert_keys)(Context&, KeyMap, const int64_t* keys, int64_t count, int64_t first_slot);
  void (*initialize_keys)(Context&, DType, const Shard& rows, int32_t first_column,
                          const int64_t* keys, InitialRows);

  // Lists are never empty, and neither are tiles or shards.
  void (*tile_copy)(Context&, const std::vector<Tile>&);
  void (*initialize)(Context&, DType, const InitializeJob&);

  // A block of scores has at least one query and one row.
  void (*sum_softmax)(Context&, const SoftmaxJob&);
  void (*softmax_gradient)(Context&, const SoftmaxGradientJob&);
  void (*select_best)(Context&, const SelectJob&);
  void (*count_better)(Context&, const CountJob&);
};

}  // namespace shardemb

// Defined by cuda/kernels.cu. C linkage lets the tests load the same kernels built for the host.
extern "C" __attribute__((visibility("default"))) const shardemb::Kernels* shardemb_cuda_kernels();
