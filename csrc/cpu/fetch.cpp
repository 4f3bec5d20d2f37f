#include "cpu/fetch.h"

#include "cpu/device.h"

namespace shardemb::SHARDEMB_ISA {

void Cpu::run_step(const Fetch& call) const {
  run_tasks(call.count, threads_for(call.most_ids * int64_t{128}), [&](int64_t number) {
    const FetchJob& job = call.jobs[number];
    if (!job.shard) return;
    const OffloadedShard& shard = call.shards.all[job.place];
    const int64_t missing = ask_for_rows(
        shard, call.ahead ? shard.array_count : 1, job.bags->id_count,
        [&](int64_t i) { return job.shard->row_at(*job.bags, static_cast<int32_t>(i)); });
    add_atomically(&shard.counts->misses, missing);
  });
}

}  // namespace shardemb::SHARDEMB_ISA
