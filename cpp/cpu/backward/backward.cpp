// Parallelizes the backward pass, in three phases: pack the weights, run the plan in reverse, and write the gradients.
#include "backward.h"

#include <deque>
#include <optional>

#include "../threads/barrier.h"
#include "../threads/parallel.h"
#include "backward_slice.h"
#include "training_memory.h"

namespace pylstm {
namespace {

// One direction of one subset of the sequences, with all its slices. Each shard has private weight gradients.
struct Shard {
  int direction, index, slice_count;
  Index first_slice, progress;  // an index into the list of slices, and an offset into the memory
};

// Every shard gets at least one sequence in every round.
BatchPartition partition_batch(const BackwardJob& job, Index count) {
  const Index round_count = ceil_div(count, job.strategy.shard_count * job.strategy.max_sequences);
  const bool equal_lengths = job.plan.get_length(count - 1) == job.plan.max_length();
  return {count, std::min<Index>(job.strategy.shard_count, count / round_count), round_count, equal_lengths};
}

// Nearly equal slices that start at multiples of `alignment`. None is empty, if there are enough such multiples.
Range partition_hidden_units(Index hidden_size, Index alignment, int slice, int slice_count) {
  const auto get_boundary = [&](int k) {
    const Index nearest = (2 * hidden_size * k / slice_count + alignment) / (2 * alignment);
    return k == slice_count ? hidden_size : std::max<Index>(nearest, k) * alignment;
  };
  return {get_boundary(slice), get_boundary(slice + 1)};
}

class BackwardPass {
 public:
  explicit BackwardPass(const BackwardJob& job)
      : job_(job),
        step_offsets_(job.cells[0].tape->step_offsets),
        partition_(partition_batch(job, step_offsets_[1])),
        rows_(std::max(partition_.max_sequences(),
                       std::min(job.strategy.max_chunk_rows, partition_.max_sequences() * job.plan.max_length()))) {
    Layout layout;
    for (int direction = 0; direction < job.direction_count; ++direction) add_direction(direction, layout);
    memory_ = training_memory_.emplace(layout.size).data();
    for (SliceWeights& weights : weights_) {
      for (LinearGradient* part : {&weights.W, &weights.R, &weights.projection}) {
        part->bind_memory(memory_);
        for (Index tile = 0; tile < part->tile_count(); ++tile) tiles_.emplace_back(part, tile);
      }
    }
    for (const Shard& shard : shards_) {
      std::uninitialized_default_construct_n(get_progress(shard), shard.slice_count);
      for (int k = 0; k < shard.slice_count; ++k) {
        slices_[shard.first_slice + k].bind_memory(memory_, &slices_[shard.first_slice], shard.slice_count);
      }
    }
  }

  void run(ThreadLease& lease) const {
    parallel_for(lease, tiles_.size(), [&](Index k) { tiles_[k].first->pack(tiles_[k].second); });
    const int group_size = std::min(job_.strategy.slice_count, lease.size()), count = shards_.size();
    const int group_count = std::min(lease.size() / group_size, count);
    if (group_size == 1) {
      parallel_for(lease, count, [&](Index k) { run_shard(shards_[k], WorkStealingBarrier(nullptr, 1, 0, 1)); });
    } else {
      // The caller joins every shard, since another group's workers may never have started.
      run_on_threads(lease, group_count * group_size, [&](int thread) {
        for (int k = thread / group_size; k < count; k += thread ? group_count : 1) {
          run_shard(shards_[k],
                    WorkStealingBarrier(get_progress(shards_[k]), group_size, thread, group_count * group_size));
        }
      });
    }
    if (partition_.shard_count > 1) {
      parallel_for(lease, tiles_.size(), [&](Index k) { tiles_[k].first->reduce_shards(tiles_[k].second); });
    }
  }

 private:
  void add_direction(int direction, Layout& layout) {
    const BackwardCell& cell = job_.cells[direction];
    // Slice boundaries are aligned to a cache line, which is a multiple of the vector size.
    const Index hidden_size = cell.cell->hidden_size, alignment = kCacheLineBytes / get_byte_size(job_.real);
    const int slice_count = std::min<Index>(job_.strategy.slice_count, ceil_div(hidden_size, alignment));
    for (int k = 0; k < slice_count; ++k) {
      weights_.emplace_back(job_, cell, partition_hidden_units(hidden_size, alignment, k, slice_count),
                            partition_.shard_count, layout);
    }
    for (int shard = 0; shard < partition_.shard_count; ++shard) {
      shards_.push_back({direction, shard, slice_count, static_cast<Index>(slices_.size()),
                         layout.allocate(slice_count * sizeof(SliceProgress))});
      for (auto slice_weights = weights_.end() - slice_count; slice_weights != weights_.end(); ++slice_weights) {
        slices_.emplace_back(job_, cell, *slice_weights, shard, partition_.max_sequences(), rows_, layout);
      }
    }
  }

  SliceProgress* get_progress(const Shard& shard) const {
    return reinterpret_cast<SliceProgress*>(memory_ + shard.progress);
  }

  // How many of the subset's sequences have this step.
  Index count_active_sequences(const Subset& subset, Index step) const {
    const Index batch_size = step_offsets_[step + 1] - step_offsets_[step];
    return batch_size > subset.first ? std::min(subset.count, ceil_div(batch_size - subset.first, subset.rank_stride))
                                     : 0;
  }

  // Processes the shard's sequences in rounds, longest first, and each round in chunks of steps, last first.
  void run_shard(const Shard& shard, WorkStealingBarrier barrier) const {
    const BackwardSlice* slices = &slices_[shard.first_slice];
    bool first_chunk = true;
    for (Index round = 0; round < partition_.round_count; ++round) {
      const Subset subset = partition_.get_subset(shard.direction, shard.index, round);
      barrier.run_phase(shard.slice_count, [&](int k) { slices[k].load_state(subset); });
      for (Index step = job_.plan.get_length(subset.first) - 1, row = 0; step >= 0 && !barrier.is_throttled(); --step) {
        const Index rows = row + count_active_sequences(subset, step);
        const bool ends_chunk = !step || rows + count_active_sequences(subset, step - 1) > rows_;
        barrier.run_phase(shard.slice_count, [&](int k) {
          slices[k].run_backward_step(subset, step, rows - row, row);
          if (ends_chunk) slices[k].finish_chunk(rows, {first_chunk, !step && round == partition_.round_count - 1});
        });
        if (ends_chunk && job_.cells[shard.direction].dx) {
          barrier.run_phase(shard.slice_count,
                            [&](int k) { slices[k].write_dx(partition_range(rows, k, shard.slice_count)); });
        }
        row = ends_chunk ? 0 : rows, first_chunk = first_chunk && !ends_chunk;
      }
      barrier.run_phase(shard.slice_count, [&](int k) { slices[k].store_state(subset); });
    }
  }

  const BackwardJob& job_;
  const Index* const step_offsets_;
  const BatchPartition partition_;
  const Index rows_;                  // the maximum per chunk
  std::deque<SliceWeights> weights_;  // slices hold references to these, so they must not move
  std::vector<BackwardSlice> slices_;
  std::vector<Shard> shards_;
  std::vector<std::pair<const LinearGradient*, Index>> tiles_;
  std::optional<TrainingMemory> training_memory_;
  char* memory_;
};

}  // namespace

void run_backward(const BackwardJob& job) {
  const BackwardPass backward(job);
  ThreadLease lease(job.strategy.thread_count, job.strategy.serial_seconds, job.strategy.slice_count > 1);
  const FloatModeGuard float_modes;
  backward.run(lease);
}

}  // namespace pylstm
