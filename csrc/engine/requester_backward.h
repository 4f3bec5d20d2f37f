// The backward phases of the rank that brought a batch: send its gradients, and collect those of
// its weights.
#pragma once

#include "engine/batch.h"

namespace shardemb {

// A segment that this rank sent, and its place in the gradients' message.
struct SentGradients {
  const RouteSegment& segment;
  const Strip& strip;
  const Bucket bucket;
  BagRows rows{};  // null data if there is no room for them
  float* counts = nullptr;

  SHARDEMB_INLINE SentGradients(const Requests& batch, const Exchange& gradients, int64_t index)
      : segment(batch.route.segment(batch.sent[index].number)),
        strip(batch.route.strip(segment.strip)),
        bucket(batch, strip.feature, segment.bucket) {
    const Feature& feature = batch.route.feature(strip.feature);
    const DType type = bucket.distinct ? feature.sum_type : feature.wire_type;
    const Messages to(batch, segment.place);
    const Bytes message = gradients.outgoing(to.at.gradients, to.size.gradients, to.own);
    const int64_t at = batch.sent[index].before.gradients - to.at.gradients;
    const int64_t bytes = rows_bytes(bucket.bags, strip.width, type);
    rows = {message.part(at, bytes).data, strip.width, type};
    if (bucket.counted) counts = message.array<float>(at + bytes, bucket.ids);
  }
};

// For each distinct id, how many of its uses reached the loss.
template <class Device>
const float* count_used(const Device& device, const Requests& batch, const Backward& call) {
  const int64_t numbers = int64_t{batch.shape.most_singles} + batch.route.dedup_sets.size;
  float* const counts = device.template allocate<float>(numbers);
  int64_t* const used = device.template allocate<int64_t>(call.used ? numbers : 0);
  const auto clear =
      each(used ? numbers : 0, SHARDEMB_LAMBDA(int64_t number) { used[number] = 0; });
  const auto count = each_item(
      batch.route.features.size, batch.shape.most_ids,
      FeatureStarts{batch.staged.features, batch.route.features.size},
      SHARDEMB_LAMBDA(int32_t feature, int64_t position) {
        if (!batch.staged.features[feature].deduped() || (used && !call.used[feature])) return;
        const int32_t number = batch.staged.distinct.of_position[position];
        if (used) return add_atomically(used + number, 1);
        // The uses of one id all store the same number.
        counts[number] = static_cast<float>(batch.staged.distinct.count_uses(number, 1));
      });
  const auto convert = each(
      used ? numbers : 0,
      SHARDEMB_LAMBDA(int64_t number) { counts[number] = static_cast<float>(used[number]); });
  device.run(clear, count, convert);
  return counts;
}

template <class Device>
void pack_counts(const Device& device, const Requests& batch, int32_t segments,
                 const Backward& call, const float* counts) {
  CopyJob* const jobs = device.template allocate<CopyJob>(segments);
  const auto list = each(
      segments, SHARDEMB_LAMBDA(int64_t index) {
        jobs[index] = CopyJob{};
        if (index >= batch.before[batch.route.ranks].segments) return;
        const SentGradients sent(batch, call.gradients, index);
        if (!sent.counts) return;
        jobs[index] = {reinterpret_cast<int32_t*>(sent.counts),
                       reinterpret_cast<const int32_t*>(counts + sent.bucket.first_id),
                       sent.bucket.ids, 0};
      });
  device.run(list, Jobs<CopyJob>{jobs, segments, 4 * int64_t{batch.shape.most_singles}});
}

// The replicas of a table all get the same sums, so only this rank's own are computed.
SHARDEMB_INLINE bool is_copied(const Route& route, const SentGradients& sent) {
  return route.feature(sent.strip.feature).path == Path::Mirrored &&
         sent.segment.place + 1 < route.ranks;
}

template <class Device>
void copy_replica_sums(const Device& device, const Requests& batch, int32_t segments,
                       const Exchange& gradients) {
  CopyJob* const jobs = device.template allocate<CopyJob>(segments);
  const auto list = each(
      segments, SHARDEMB_LAMBDA(int64_t index) {
        jobs[index] = CopyJob{};
        if (index >= batch.before[batch.route.ranks].segments) return;
        const SentGradients sent(batch, gradients, index);
        if (!sent.bucket.distinct || !is_copied(batch.route, sent)) return;
        const int32_t cell = batch.route.cell_of(sent.segment.bucket, sent.segment.strip);
        const BagRows own = SentGradients(batch, gradients, batch.sent_of_cell[cell]).rows;
        if (!sent.rows.data || !own.data) return;
        jobs[index] = {static_cast<int32_t*>(sent.rows.data), static_cast<int32_t*>(own.data),
                       rows_bytes(sent.bucket.ids, own.stride, own.dtype) / 4, 0};
      });
  device.run(list, Jobs<CopyJob>{jobs, segments, gradients.sent.size});
}

// Each segment of distinct ids gets the sum of each one's gradients.
template <class Device>
void pack_sums(const Device& device, const Requests& batch, int32_t segments,
               const Backward& call) {
  const Route& route = batch.route;
  const int32_t features = route.features.size, widest = route.widest_deduped;
  // The gradient of each use that didn't reach the loss.
  double* const zeros = device.template allocate<double>(widest);
  UseGradients* const gradients = device.template allocate<UseGradients>(features);
  SumJob* const jobs = device.template allocate<SumJob>(segments);
  const auto list = each(
      larger(larger(features, widest), segments), SHARDEMB_LAMBDA(int64_t index) {
        if (index < widest) zeros[index] = 0;
        if (index < features) {
          const auto number = static_cast<int32_t>(index);
          const StagedFeature& own = batch.staged.features[number];
          const Feature& feature = batch.route.feature(number);
          const BagRows rows = rows_of(batch, call.outputs, number, 0);
          const bool used =
              (!call.used || call.used[number]) && rows.data &&
              row_count(batch, call.outputs, number) == (own.bounded ? own.bags : own.ids);
          gradients[number] = {used ? rows : BagRows{zeros, 0, feature.type}, used && own.weighted,
                               feature.sum_type == DType::F16};
          if (!own.deduped()) gradients[number].rows.data = nullptr;
        }
        if (index >= segments) return;
        jobs[index] = SumJob{};
        if (index >= batch.before[batch.route.ranks].segments) return;
        const SentGradients sent(batch, call.gradients, index);
        const Strip& strip = sent.strip;
        const Route& own = batch.route;
        if (!sent.bucket.distinct || !sent.rows.data || is_copied(own, sent)) return;
        const DedupSet& set = own.dedup_sets.in(own.blob)[own.rule(strip.feature).dedup_set];
        const int32_t* const members = own.dedup_members.in(own.blob) + set.first_member;
        bool used = !call.used;
        for (int32_t member = 0; !used && member < set.members; ++member) {
          used = call.used[members[member]];
        }
        if (!used) return;
        jobs[index] = {sent.bucket.first_id,
                       sent.bucket.ids,
                       strip.column,
                       strip.width,
                       own.feature(strip.feature).type,
                       sent.rows,
                       members,
                       set.members};
      });
  const float* const counts = route.sends_counts ? count_used(device, batch, call) : nullptr;
  device.run(list,
             UseSums{batch.staged.distinct,
                     batch.staged.weights,
                     counts,
                     gradients,
                     {jobs, segments, call.gradients.sent.size + call.gradients.received.size},
                     batch.shape.most_singles,
                     widest,
                     route.sum_types});
  if (route.dedups_replicas) copy_replica_sums(device, batch, segments, call.gradients);
  if (counts) pack_counts(device, batch, segments, call, counts);
}

// Each segment gets the gradient of each of its bags: a lookup into the outputs' gradients.
// `deduped` is the flag of the headers, by which the host spares the launches of `pack_sums`.
template <class Device>
void pack_gradients(Context& context, const Requests& batch, int32_t segments, bool deduped,
                    const Backward& call) {
  const Device device{context};
  const int32_t features = batch.route.features.size;
  const int64_t words = ceil_div(features, 32);
  const auto write_bits = each(
      batch.route.ranks * words, SHARDEMB_LAMBDA(int64_t index) {
        const Messages to(batch, static_cast<int32_t>(index / words));
        const int64_t word = index % words;
        uint32_t bits = call.used ? 0 : ~0u;
        for (int64_t bit = 0; call.used && bit < 32 && 32 * word + bit < features; ++bit) {
          bits |= uint32_t{call.used[32 * word + bit]} << bit;
        }
        const Bytes message = call.gradients.outgoing(to.at.gradients, to.size.gradients, to.own);
        if (auto* all = message.array<uint32_t>(0, words)) all[word] = bits;
      });

  LookupJob* const jobs = device.template allocate<LookupJob>(segments);
  const auto list = each(
      segments, SHARDEMB_LAMBDA(int64_t index) {
        const Route& route = batch.route;
        LookupJob& job = jobs[index] = LookupJob{};
        if (index >= batch.before[route.ranks].segments) return;
        const SentGradients sent(batch, call.gradients, index);
        const Strip& strip = sent.strip;
        const Bucket& bucket = sent.bucket;
        if (!sent.rows.data || bucket.distinct || (call.used && !call.used[strip.feature])) return;
        const BagRows from = rows_of(batch, call.outputs, strip.feature, strip.column);
        const auto rows = static_cast<uint32_t>(row_count(batch, call.outputs, strip.feature));
        job = {{from.data, 0, rows, strip.width},
               from.stride,
               from.dtype,
               rows_in_order(bucket.bags),
               sent.rows};
        if (route.rule(strip.feature).blocks > 1) {
          job.bags.ids = {batch.staged.part_bags + bucket.first_part, false};
        }
      });
  const int64_t bytes = call.gradients.sent.size + call.gradients.received.size;
  device.run(write_bits, list, Lookups{{jobs, segments, bytes}, batch.route.output_types});
  if (deduped && batch.shape.most_singles && segments) pack_sums(device, batch, segments, call);
}

// The gradient of each weight: the sum of the dot products that the owners of its row's columns
// took. `out` is in the order of the caller's ids.
template <class Device>
void assemble_dots(Context& context, const Requests& batch, Bytes received, Reals out) {
  const Device device{context};
  const auto add = each_item(
      batch.route.features.size, batch.shape.most_ids,
      FeatureStarts{batch.staged.features, batch.route.features.size},
      SHARDEMB_LAMBDA(int32_t number, int64_t spot) {
        const Staged& staged = batch.staged;
        const Feature& feature = batch.route.feature(number);
        const FeatureRule& rule = batch.route.rule(number);
        const StagedFeature& own = staged.features[number];
        const bool travelled = feature.path == Path::Routed || feature.path == Path::Mirrored;
        if (!staged.ok() || !own.weighted || own.deduped() || rule.mean || !travelled) return;
        const bool cut = rule.blocks > 1;
        const int32_t bucket =
            cut ? staged.part_buckets[staged.part_of_spot[spot]] : rule.first_bucket;
        const Reals dots{received.data, out.wide};
        double sum = 0;
        for (int32_t column = 0; column < feature.strips; ++column) {
          const int32_t cell = batch.route.cell_of(bucket, feature.first_strip + column);
          const int64_t at = batch.sent[batch.sent_of_cell[cell]].before.entries + spot -
                             staged.bucket_starts[bucket];
          if (at < received.size / dots.item_size()) sum += dots[at];
        }
        out.set(own.origin + (cut ? staged.position_of_spot[spot] : spot) - own.first_id, sum);
      });
  device.run(add);
}

}  // namespace shardemb
