// Assigns sequences to threads. Both passes use the same assignment, so a core reads the tape records that it wrote.
#pragma once

#include "../memory.h"

namespace pylstm {

// The `count` sequences of ranks first, first + rank_stride, ..., each with at least one step to run.
struct Subset {
  int direction;
  Index first, rank_stride, count;
};

// `count` sequences run in `round_count` batches, longest first. Each batch is divided into `shard_count` subsets,
// which run concurrently with no synchronization.
struct BatchPartition {
  Index count, shard_count, round_count;
  bool equal_lengths;

  Index max_sequences() const { return ceil_div(ceil_div(count, round_count), shard_count); }

  // Unequal lengths are assigned round-robin for load balance, and equal ones contiguously to avoid false sharing.
  Subset get_subset(int direction, Index shard, Index round) const {
    const Index first = count * round / round_count, size = count * (round + 1) / round_count - first;
    if (!equal_lengths) return {direction, first + shard, shard_count, ceil_div(size - shard, shard_count)};
    const Index begin = ceil_div(size * shard, shard_count);
    return {direction, first + begin, 1, ceil_div(size * (shard + 1), shard_count) - begin};
  }
};

}  // namespace pylstm
