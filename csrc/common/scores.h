// What is done with a block of scores between two matrix products. Each kernel folds the block into
// a few numbers per query, so a softmax or a ranking over all rows never holds more than one block.
#pragma once

#include "common/dtype.h"

namespace shardemb {

// The scores of some queries, one line each, for consecutive rows of a table. Lines are aligned to
// 16 bytes. What lies between `rows` and `stride` means nothing, and may be read or overwritten.
struct Scores {
  void* values;
  DType dtype;
  int32_t queries, rows, stride;
  int64_t first_row;

  template <class T>
  SHARDEMB_INLINE T* line(int32_t query) const {
    return static_cast<T*>(values) + int64_t{query} * stride;
  }

  // Where a row's score is in each line: -1 if it comes before the block, and `rows` if after.
  SHARDEMB_INLINE int32_t place_of(int64_t id) const {
    return static_cast<int32_t>(clamped(id, first_row - 1, first_row + rows) - first_row);
  }
};

template <class S>
constexpr S kLowest = -static_cast<S>(INFINITY);

// What to subtract from scores so that their exponentials can't overflow. Where all are -inf,
// subtracting the largest would turn their zeros into NaN.
template <class S>
SHARDEMB_INLINE S shift_for(S largest) {
  return largest == kLowest<S> ? S{0} : largest;
}

// Of one query's scores so far. It starts as {-inf, 0, 0, 0}.
struct SoftmaxSums {
  double largest;
  double exponentials;  // the sum of exp(score - largest)
  double scores;        // their plain sum, for label smoothing
  double target;        // the target's score, once its block has come

  SHARDEMB_INLINE void add(double block_largest, double block_exponentials, double block_scores) {
    const double joint = larger(largest, block_largest), shift = shift_for(joint);
    exponentials = exponentials * std::exp(largest - shift) +
                   block_exponentials * std::exp(block_largest - shift);
    largest = joint;
    scores += block_scores;
  }
};

struct SoftmaxJob {
  Scores scores;
  const int64_t* targets;
  SoftmaxSums* sums;
  double cap;  // if it is not 0, cap * tanh(score / cap) takes each score's place
};

// A score's gradient is factor * exp(score - largest) - uniform, less `target` for the target.
struct SoftmaxTerms {
  double largest, factor, uniform, target;
};

// Replaces each score with its gradient. Under a cap, that is times 1 - tanh(score / cap)^2.
struct SoftmaxGradientJob {
  Scores scores;
  const int64_t* targets;
  const SoftmaxTerms* terms;
  double cap;
};

// For each query, the ids to pass over: rising, but with repeats and -1 allowed.
struct Exclusions {
  const int64_t* ids;
  const int64_t* bounds;  // one more than there are queries; null if nothing is excluded
  int64_t count;

  struct Span {
    int64_t begin, end;
  };

  // The places in `ids` of those of a query that are from `low` up to but without `high`.
  SHARDEMB_INLINE Span between(int32_t query, int64_t low, int64_t high) const {
    if (!bounds) return {0, 0};
    const int64_t end = clamped<int64_t>(bounds[query + 1], 0, count);
    const int64_t begin = first_from(low, clamped<int64_t>(bounds[query], 0, end), end);
    return {begin, first_from(high, begin, end)};
  }

  SHARDEMB_INLINE bool has(int32_t query, int64_t id) const {
    const Span span = between(query, id, id + 1);
    return span.begin < span.end;
  }

 private:
  SHARDEMB_INLINE int64_t first_from(int64_t id, int64_t begin, int64_t end) const {
    while (begin < end) {
      const int64_t middle = begin + (end - begin) / 2;
      if (ids[middle] < id) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }
};

// A row in a ranking. Keys are ordered as torch.sort orders scores: -0 equals 0, and NaN is above
// everything. An empty place is {INT64_MIN, -1}, which is below -inf.
struct Ranked {
  int64_t key, id;

  SHARDEMB_INLINE static Ranked of(double score, int64_t id) {
    return {score != score ? INT64_MAX : flip(bit_cast<int64_t>(score + 0.0)), id};
  }

  // NaN for an empty place too, so that no score is at or below it.
  SHARDEMB_INLINE double score() const { return bit_cast<double>(flip(key)); }

  SHARDEMB_INLINE bool precedes(const Ranked& other) const {
    return key > other.key || (key == other.key && id < other.id);
  }

 private:
  // The bits of negative floats fall as the floats rise.
  SHARDEMB_INLINE static int64_t flip(int64_t bits) { return bits < 0 ? bits ^ INT64_MAX : bits; }
};

// Keeps each query's `k` best rows, the best first. Blocks must come in the order of their rows,
// since a score that only equals the worst that is kept is passed over.
struct SelectJob {
  Scores scores;
  Exclusions exclusions;
  Ranked* best;
  int32_t k;
};

// Adds to each query's count the rows that come before its target in the ranking.
struct CountJob {
  Scores scores;
  Exclusions exclusions;
  const int64_t* targets;  // ~row for one that is not among these rows, but would come before that
  const double* target_scores;
  int64_t* counts;
};

// One query's target, against which the scores of a block are held.
template <class S>
struct Target {
  S score;
  int32_t place, own;  // `own` is -1 if it has no row

  SHARDEMB_INLINE Target(const CountJob& job, int32_t query)
      : score(static_cast<S>(job.target_scores[query])),
        place(job.scores.place_of(larger(job.targets[query], ~job.targets[query]))),
        own(job.targets[query] < 0 ? -1 : place) {}

  // As Ranked::precedes. It has no branches, so a loop over it is vectorised.
  SHARDEMB_INLINE int32_t follows(S other, int32_t at) const {
    const int32_t other_is_nan = other != other, is_number = score == score;
    const int32_t above = (other > score) | (other_is_nan & is_number);
    return (above & (at != own)) | (((other == score) | other_is_nan) & (at < place));
  }

  // How many excluded rows a count over the whole line includes; or of `parts` shares, one.
  template <class T>
  SHARDEMB_INLINE int32_t count_excluded(const CountJob& job, int32_t query, int part,
                                         int parts) const {
    const Scores& scores = job.scores;
    const int64_t* const ids = job.exclusions.ids;
    const auto span =
        job.exclusions.between(query, scores.first_row, scores.first_row + scores.rows);
    int32_t count = 0;
    for (int64_t i = span.begin + part; i < span.end; i += parts) {
      const int32_t at = scores.place_of(ids[i]);
      if (at < 0 || at == scores.rows || (i > span.begin && ids[i - 1] == ids[i])) continue;
      count += follows(convert<S>(scores.line<T>(query)[at]), at);
    }
    return count;
  }
};

}  // namespace shardemb
