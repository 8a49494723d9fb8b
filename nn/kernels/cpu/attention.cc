// Scores are held as [keys, queries], with a query in each lane of a vector. So the softmax needs no sum across lanes,
// and the keys and values are multiplied as they lie. Only a block's queries and their gradients are transposed.

#include "sluice/nn/kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "hwy/aligned_allocator.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/casts-inl.h"
#include "sluice/nn/kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockQueries = 64;
// How many keys are multiplied with all of a block's queries before the next keys are, so that they stay in the cache.
constexpr int64_t kKeysAtOnce = 256;

// The indices from `first` to before `end`.
struct Range {
  int64_t size() const { return end - first; }
  Range Within(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }

  int64_t first;
  int64_t end;
};

// A row-major fp32 matrix in scratch memory.
struct Rows {
  float* At(int64_t row, int64_t column = 0) const { return data + row * stride + column; }

  float* data;
  int64_t stride;
};

// Hands out matrices from memory that the thread keeps. One Scratch may exist on a thread at a time.
class Scratch {
 public:
  // An odd number of cache lines spreads the rows over all sets of the cache.
  static int64_t Stride(int64_t columns) { return (CeilDiv(columns, kLineFloats) | 1) * kLineFloats; }

  // Makes room for that many rows of a head's size, and that many of a block's.
  Scratch(int64_t head_dim, int64_t head_rows, int64_t block_rows) {
    thread_local hwy::AlignedVector<float> memory;
    const size_t floats = head_rows * Stride(head_dim) + block_rows * Stride(kBlockQueries);
    if (memory.size() < floats) memory = hwy::AlignedVector<float>(floats);
    next_ = memory.data();
  }

  Rows Take(int64_t rows, int64_t columns) {
    const Rows taken{next_, Stride(columns)};
    next_ += rows * taken.stride;
    return taken;
  }

 private:
  float* next_;
};

void* Address(const AttentionGroup& group, const Heads& heads, int64_t head, int64_t token) {
  return static_cast<char*>(heads.data) + (head * heads.head_stride + token * heads.token_stride) * SizeOf(group.dtype);
}

void Read(const AttentionGroup& group, const Heads& from, int64_t head, Range tokens, Rows to) {
  WidenRows(group.dtype, Address(group, from, head, tokens.first), from.token_stride, tokens.size(), group.head_dim,
            to.data, to.stride);
}

void Write(const AttentionGroup& group, Rows from, const Heads& to, int64_t head, Range tokens) {
  NarrowRows(group.dtype, from.data, from.stride, tokens.size(), group.head_dim, Address(group, to, head, tokens.first),
             to.token_stride);
}

// Computes `rows` rows of a tile of any width.
void MultiplyRows(Tile tile, int64_t rows) {
  for (int64_t left = tile.columns; left > 0; left -= kTileColumns) {
    tile.columns = std::min(left, kTileColumns);
    MultiplyAnyTile(tile, rows);
    tile.b += kTileColumns;
    tile.out += kTileColumns;
    if (tile.base != nullptr) tile.base += kTileColumns;
  }
}

// Up to kBlockQueries consecutive queries, and the keys that any of them sees. A matrix of its scores has a row for
// each of those keys, and a column for each query.
class Block {
 public:
  Block(const AttentionGroup& group, int64_t first)
      : head_dim_(group.head_dim),
        window_(group.window),
        queries_{first, std::min(first + kBlockQueries, group.length)},
        keys_(KeysOf(queries_)) {}

  Range queries() const { return queries_; }

  // Multiplies `of_keys` [length, head_dim] with `of_queries` [queries, head_dim], which it transposes into `turned`.
  // It leaves out the vectors of scores that are wholly masked.
  void Score(Rows of_keys, Rows of_queries, Rows turned, Rows scores) const {
    Transpose(of_queries.data, of_queries.stride, queries_.size(), head_dim_, turned.data, turned.stride);
    for (int64_t key = keys_.first, rows = 0; key < keys_.end; key += rows) {
      rows = NextTileRows(keys_.end - key);
      const Range seeing = QueriesOf({key, key + rows});
      const int64_t first = (seeing.first - queries_.first) / kLanes * kLanes;
      const int64_t end = CeilDiv(seeing.end - queries_.first, kLanes) * kLanes;
      MultiplyRows({of_keys.At(key), of_keys.stride, 1, turned.At(0, first), turned.stride, head_dim_, end - first,
                    scores.At(key - keys_.first, first), scores.stride},
                   rows);
    }
  }

  // Sets `result` [queries, head_dim] to each query's sum of the rows of `of_keys`, weighted by its `scores`.
  void SumOverKeys(Rows scores, Rows of_keys, Rows result) const {
    for (int64_t first = keys_.first; first < keys_.end; first += kKeysAtOnce) {
      for (int64_t row = 0, rows = 0; row < queries_.size(); row += rows) {
        rows = NextTileRows(queries_.size() - row);
        const Range all = KeysOf({queries_.first + row, queries_.first + row + rows});
        const Range keys = all.Within({first, first + kKeysAtOnce});
        if (keys.size() <= 0) continue;
        MultiplyRows({scores.At(keys.first - keys_.first, row), 1, scores.stride, of_keys.At(keys.first),
                      of_keys.stride, keys.size(), head_dim_, result.At(row), result.stride,
                      keys.first == all.first ? nullptr : result.At(row), result.stride},
                     rows);
      }
    }
  }

  // Adds to `sums` [length, head_dim] each key's sum of the rows of `of_queries`, weighted by its `scores`.
  void AddOverQueries(Rows scores, Rows of_queries, Rows sums) const {
    for (int64_t key = keys_.first, rows = 0; key < keys_.end; key += rows) {
      rows = NextTileRows(keys_.end - key);
      const Range seeing = QueriesOf({key, key + rows});
      const int64_t first = seeing.first - queries_.first;
      MultiplyRows({scores.At(key - keys_.first, first), scores.stride, 1, of_queries.At(first), of_queries.stride,
                    seeing.size(), head_dim_, sums.At(key), sums.stride, sums.At(key), sums.stride},
                   rows);
    }
  }

  // A vector of a block's queries, and the rows of scores that Score() has computed for it.
  class Column {
   public:
    Column(const Block& block, int64_t index)
        : index_(index),
          queries_(block.queries_.Within({block.queries_.first + index, block.queries_.first + index + kLanes})),
          keys_(block.KeysOf(queries_)),
          all_keys_(block.keys_),
          window_(block.window_) {}

    Range queries() const { return queries_; }

    // Calls `body` with the offset of each computed vector in a matrix of scores, and a function that replaces the
    // masked lanes of such a vector by those of another.
    template <typename Body>
    HWY_INLINE void ForEach(const Body& body) const {
      const hn::RebindToSigned<hn::ScalableTag<float>> integers;
      const auto window = hn::Set(integers, static_cast<int32_t>(window_));
      const auto masked = [&](Range keys) SLUICE_LAMBDA {
        for (int64_t key = keys.first; key < keys.end; ++key) {
          const auto distance = hn::Iota(integers, static_cast<int32_t>(queries_.first - key));
          const auto seen = hn::RebindMask(kTag, hn::And(distance >= hn::Zero(integers), distance < window));
          body(Offset(key), [&](Vector own, Vector other) SLUICE_LAMBDA { return hn::IfThenElse(seen, own, other); });
        }
      };
      // The keys that all lanes see.
      const int64_t first = std::clamp(queries_.first + kLanes - window_, keys_.first, queries_.first);
      masked({keys_.first, first});
      for (int64_t key = first; key < queries_.first; ++key)
        body(Offset(key), [](Vector own, Vector /*other*/) SLUICE_LAMBDA { return own; });
      masked({queries_.first, keys_.end});
    }

    // Zeroes the vectors that ForEach() leaves out, as far as a tile that also has other queries can reach them.
    void ZeroMargins(Rows scores) const {
      for (const Range margin :
           {Range{keys_.first - kTileRows, keys_.first}, Range{keys_.end, keys_.end + kTileRows}}) {
        const Range keys = margin.Within(all_keys_);
        for (int64_t key = keys.first; key < keys.end; ++key)
          hn::Store(hn::Zero(kTag), kTag, scores.data + Offset(key));
      }
    }

   private:
    int64_t Offset(int64_t key) const { return (key - all_keys_.first) * Scratch::Stride(kBlockQueries) + index_; }

    const int64_t index_;
    const Range queries_;
    const Range keys_;
    const Range all_keys_;
    const int64_t window_;
  };

 private:
  Range KeysOf(Range queries) const { return {std::max<int64_t>(0, queries.first + 1 - window_), queries.end}; }
  Range QueriesOf(Range keys) const { return queries_.Within({keys.first, keys.end - 1 + window_}); }

  const int64_t head_dim_;
  const int64_t window_;
  const Range queries_;
  const Range keys_;
};

// Replaces the scores by the softmax's numerators, and writes each query's denominator and logsumexp.
void Exponentiate(const Block::Column column, float scale, Rows scores, float* totals, float* log_sums) {
  Vector largest = Splat(-INFINITY);
  column.ForEach([&](int64_t at, const auto& mask) SLUICE_LAMBDA {
    largest = hn::Max(largest, mask(hn::Load(kTag, scores.data + at), Splat(-INFINITY)));
  });
  const Vector shift = largest * Splat(scale);
  Vector total = hn::Zero(kTag);
  column.ForEach([&](int64_t at, const auto& mask) SLUICE_LAMBDA {
    const Vector term =
        mask(ExpOfNegative(hn::MulSub(hn::Load(kTag, scores.data + at), Splat(scale), shift)), hn::Zero(kTag));
    total += term;
    hn::Store(term, kTag, scores.data + at);
  });
  column.ZeroMargins(scores);
  const int64_t count = column.queries().size();
  Store(total, totals, count);
  Store(shift, log_sums, count);
  for (int64_t i = 0; i < count; ++i) log_sums[i] += std::log(totals[i]);
}

// Replaces the scores by their softmax, and `gradients`, the gradients of that softmax, by those of the scores.
void SoftmaxBackward(const Block::Column column, float scale, const float* log_sums, Rows scores, Rows gradients) {
  const Vector shift = Load(log_sums, column.queries().size());
  Vector mean = hn::Zero(kTag);
  column.ForEach([&](int64_t at, const auto& mask) SLUICE_LAMBDA {
    const Vector weight =
        mask(ExpOfNegative(hn::MulSub(hn::Load(kTag, scores.data + at), Splat(scale), shift)), hn::Zero(kTag));
    mean = hn::MulAdd(weight, hn::Load(kTag, gradients.data + at), mean);
    hn::Store(weight, kTag, scores.data + at);
  });
  column.ForEach([&](int64_t at, const auto& /*mask*/) SLUICE_LAMBDA {
    const Vector weight = hn::Load(kTag, scores.data + at) * Splat(scale);
    hn::Store(weight * (hn::Load(kTag, gradients.data + at) - mean), kTag, gradients.data + at);
  });
  column.ZeroMargins(scores);
  column.ZeroMargins(gradients);
}

}  // namespace

void AttendForward(const AttentionGroup& group, const Heads& output) {
  const int64_t length = group.length;
  const int64_t head_dim = group.head_dim;
  Scratch scratch(head_dim, 2 * length + kBlockQueries, length + head_dim);
  const Rows keys = scratch.Take(length, head_dim);
  const Rows values = scratch.Take(length, head_dim);
  // The block's queries, and then its output.
  const Rows rows = scratch.Take(kBlockQueries, head_dim);
  const Rows turned = scratch.Take(head_dim, kBlockQueries);
  const Rows scores = scratch.Take(length, kBlockQueries);
  Read(group, group.keys, 0, {0, length}, keys);
  Read(group, group.values, 0, {0, length}, values);
  for (int64_t first = 0; first < length; first += kBlockQueries) {
    const Block block(group, first);
    const int64_t count = block.queries().size();
    for (int64_t head = 0; head < group.query_heads; ++head) {
      float* const log_sums = group.log_sums + head * group.log_sums_stride + first;
      float totals[kBlockQueries];
      Read(group, group.queries, head, block.queries(), rows);
      block.Score(keys, rows, turned, scores);
      for (int64_t i = 0; i < count; i += kLanes)
        Exponentiate({block, i}, group.scale, scores, totals + i, log_sums + i);
      block.SumOverKeys(scores, values, rows);
      for (int64_t i = 0; i < count; ++i) {
        const Vector share = Splat(1 / totals[i]);
        for (int64_t j = 0; j < head_dim; j += kLanes)
          hn::Store(hn::Load(kTag, rows.At(i, j)) * share, kTag, rows.At(i, j));
      }
      Write(group, rows, output, head, block.queries());
    }
  }
}

void AttendBackward(const AttentionGroup& group, const AttentionGradients& gradients) {
  const int64_t length = group.length;
  const int64_t head_dim = group.head_dim;
  Scratch scratch(head_dim, 4 * length + 2 * kBlockQueries, 2 * length + head_dim);
  const Rows keys = scratch.Take(length, head_dim);
  const Rows values = scratch.Take(length, head_dim);
  const Rows of_keys = scratch.Take(length, head_dim);
  const Rows of_values = scratch.Take(length, head_dim);
  // The block's queries, and then their gradient.
  const Rows rows = scratch.Take(kBlockQueries, head_dim);
  const Rows of_output = scratch.Take(kBlockQueries, head_dim);
  const Rows turned = scratch.Take(head_dim, kBlockQueries);
  const Rows weights = scratch.Take(length, kBlockQueries);
  const Rows of_scores = scratch.Take(length, kBlockQueries);
  Read(group, group.keys, 0, {0, length}, keys);
  Read(group, group.values, 0, {0, length}, values);
  for (const Rows sums : {of_keys, of_values}) std::fill(sums.data, sums.At(length), 0.0F);
  for (int64_t first = 0; first < length; first += kBlockQueries) {
    const Block block(group, first);
    for (int64_t head = 0; head < group.query_heads; ++head) {
      const float* const log_sums = group.log_sums + head * group.log_sums_stride + first;
      Read(group, group.queries, head, block.queries(), rows);
      Read(group, gradients.output, head, block.queries(), of_output);
      block.Score(keys, rows, turned, weights);
      block.Score(values, of_output, turned, of_scores);
      for (int64_t i = 0; i < block.queries().size(); i += kLanes)
        SoftmaxBackward({block, i}, group.scale, log_sums + i, weights, of_scores);
      block.AddOverQueries(weights, of_output, of_values);
      block.AddOverQueries(of_scores, rows, of_keys);
      block.SumOverKeys(of_scores, keys, rows);
      Write(group, rows, gradients.queries, head, block.queries());
    }
  }
  Write(group, of_keys, gradients.keys, 0, {0, length});
  Write(group, of_values, gradients.values, 0, {0, length});
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(AttendForward);
HWY_EXPORT(AttendBackward);

void Attend(const AttentionGroup& group, const Heads& output) { HWY_DYNAMIC_DISPATCH(AttendForward)(group, output); }

void AttendBackward(const AttentionGroup& group, const AttentionGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(AttendBackward)(group, gradients);
}

}  // namespace sluice::kernels::cpu
#endif
