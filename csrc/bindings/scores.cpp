// The ops on a block of scores. common/scores.h says what each does.
#include "common/scores.h"

#include "bindings/call.h"

namespace shardemb {
namespace {

// The first `rows` columns of `matrix` are the scores of a table's rows from `first_row` on.
Scores scores_in(const Tensor& matrix, const Buffer& values, int64_t first_row, int64_t rows) {
  require(is_float(values.dtype) && matrix.dim() == 2, "scores must be a floating-point matrix");
  const int64_t stride = matrix.size(1);
  require(stride <= 1 << 30 && stride * size_of(values.dtype) % 16 == 0 &&
              reinterpret_cast<uintptr_t>(values.data) % 16 == 0,
          "each line of scores must be aligned to 16 bytes, and have at most 2^30");
  require(rows >= 1 && rows <= stride, "lines of ", stride, " scores can't hold ", rows, " rows");
  require(first_row >= 0 && first_row < int64_t{1} << 62, "bad first row ", first_row);
  return {values.data,
          values.dtype,
          small(matrix.size(0), "the number of queries"),
          static_cast<int32_t>(rows),
          static_cast<int32_t>(stride),
          first_row};
}

// `count` structs, which are made of words of type Word.
template <class T, class Word>
T* records(const Buffer& buffer, int64_t count) {
  constexpr int64_t kWords = sizeof(T) / sizeof(Word);
  return reinterpret_cast<T*>(buffer.array<Word>(count * kWords));
}

const int64_t* targets_in(Call& call, const Tensor& targets, const Scores& scores) {
  return call.input(targets, "targets").array<int64_t>(scores.queries);
}

Exclusions exclusions_in(Call& call, const MaybeTensor& excluded, const MaybeTensor& bounds,
                         const Scores& scores) {
  require(excluded.has_value() == bounds.has_value(), "excluded ids need their bounds");
  if (!excluded) return {};
  const Buffer ids = call.input(*excluded, "the excluded ids");
  return {ids.array<int64_t>(ids.size),
          call.input(*bounds, "bounds").array<int64_t>(int64_t{scores.queries} + 1), ids.size};
}

void sum_softmax(const Tensor& matrix, int64_t first_row, int64_t rows, const Tensor& targets,
                 const Tensor& sums, double cap) {
  Call call;
  const Scores scores = scores_in(matrix, call.input(matrix, "scores"), first_row, rows);
  const SoftmaxJob job{scores, targets_in(call, targets, scores),
                       records<SoftmaxSums, double>(call.output(sums, "sums"), scores.queries),
                       cap};
  if (scores.queries) call.kernels().sum_softmax(call, job);
}

void softmax_gradient(const Tensor& matrix, int64_t first_row, int64_t rows, const Tensor& targets,
                      const Tensor& terms, double cap) {
  Call call;
  const Scores scores = scores_in(matrix, call.output(matrix, "scores"), first_row, rows);
  const SoftmaxGradientJob job{
      scores, targets_in(call, targets, scores),
      records<SoftmaxTerms, double>(call.input(terms, "terms"), scores.queries), cap};
  if (scores.queries) call.kernels().softmax_gradient(call, job);
}

void select_best(const Tensor& matrix, int64_t first_row, int64_t rows, const MaybeTensor& excluded,
                 const MaybeTensor& bounds, const Tensor& best) {
  Call call;
  const Scores scores = scores_in(matrix, call.input(matrix, "scores"), first_row, rows);
  const Buffer kept = call.output(best, "best");
  require(best.dim() == 3 && best.size(1) >= 1 && best.size(2) == 2,
          "best must be [queries, k, 2]");
  const int32_t k = small(best.size(1), "k");
  const SelectJob job{scores, exclusions_in(call, excluded, bounds, scores),
                      records<Ranked, int64_t>(kept, int64_t{scores.queries} * k), k};
  if (scores.queries) call.kernels().select_best(call, job);
}

void count_better(const Tensor& matrix, int64_t first_row, int64_t rows,
                  const MaybeTensor& excluded, const MaybeTensor& bounds, const Tensor& targets,
                  const Tensor& target_scores, const Tensor& counts) {
  Call call;
  const Scores scores = scores_in(matrix, call.input(matrix, "scores"), first_row, rows);
  const CountJob job{scores, exclusions_in(call, excluded, bounds, scores),
                     targets_in(call, targets, scores),
                     call.input(target_scores, "target_scores").array<double>(scores.queries),
                     call.output(counts, "counts").array<int64_t>(scores.queries)};
  if (scores.queries) call.kernels().count_better(call, job);
}

[[maybe_unused]] const bool defined[] = {
    define_op("sum_softmax(Tensor scores, int first_row, int rows, Tensor targets, "
              "Tensor(a!) sums, float cap=0) -> ()",
              TORCH_BOX(&sum_softmax)),
    define_op("softmax_gradient(Tensor(a!) scores, int first_row, int rows, Tensor targets, "
              "Tensor terms, float cap=0) -> ()",
              TORCH_BOX(&softmax_gradient)),
    define_op("select_best(Tensor scores, int first_row, int rows, Tensor? excluded, "
              "Tensor? bounds, Tensor(a!) best) -> ()",
              TORCH_BOX(&select_best)),
    define_op("count_better(Tensor scores, int first_row, int rows, Tensor? excluded, "
              "Tensor? bounds, Tensor targets, Tensor target_scores, Tensor(a!) counts) -> ()",
              TORCH_BOX(&count_better))};

}  // namespace
}  // namespace shardemb
