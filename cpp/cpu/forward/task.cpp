#include "task.h"

#include <utility>

namespace pylstm {
namespace {

Slice get_full_slice(const Cell& cell) { return {0, {0, cell.W.blocks}}; }

void run_layer_serially(const TaskContext& task, const Chunk& chunk, int k) {
  const Cell& cell = task.get_cell(k);
  const Recurrence recurrence(task, chunk, k, get_full_slice(cell));
  const Index last_step = chunk.steps - 1;
  bool may_be_small = true;
  for (Index s = 0; s < chunk.steps; ++s) {
    if (may_be_small && s && s < last_step && chunk.get_step_rows(s) == 1 &&
        (may_be_small = recurrence.try_run_small_cell(s, last_step))) {
      s = last_step;
    }
    recurrence.run_step(s);
    if (cell.second.blocks) Recurrence(task, chunk, k, {0, {0, cell.second.blocks}}).finish_step(s);
  }
}

// Divides one layer's hidden units among a group's threads. Boundaries are aligned to the cache lines of h and c.
class LayerSlices {
 public:
  LayerSlices(const Job& job, const Cell& cell, const WorkStealingBarrier& barrier)
      : cell_(cell),
        line_blocks_(kCacheLineBytes / job.kernels->vector_bytes),
        count_(get_slice_count(cell.W.blocks, cell.slice_alignment(), barrier.slice_count())),
        own_slice_(get_slice(std::min(barrier.own_slice(), count_ - 1))) {}

  int count() const { return count_; }
  Slice operator[](int index) const { return index == own_slice_.index ? own_slice_ : get_slice(index); }

  // The phase of step s that follows Recurrence::run_step, if the cell has a second GEMM.
  void finish_step(const TaskContext& task, const Chunk& chunk, int k, Index s, WorkStealingBarrier& barrier) const {
    if (!cell_.second.blocks) return;
    const int part_count = get_slice_count(cell_.second.blocks, kTileVectors, count_);
    barrier.run_phase(part_count, [&](int part) {
      const Slice projected{part, get_slice_blocks(cell_.second.blocks, kTileVectors, part, part_count)};
      Recurrence(task, chunk, k, cell_.is_lstm() ? projected : (*this)[part]).finish_step(s);
    });
  }

 private:
  Slice get_slice(int index) const {
    return {index, get_slice_blocks(cell_.W.blocks, cell_.slice_alignment(), index, count_, line_blocks_)};
  }

  const Cell& cell_;
  const Index line_blocks_;
  const int count_;
  const Slice own_slice_;
};

// One layer's work on one chunk.
struct Stage {
  const Chunk* chunk;  // null for none
  int layer;
};

// Runs a stage, starting with its input GEMM unless `input_is_ready`. If there is a `next` stage, each step also
// computes part of that stage's input GEMM.
void run_stage(const Job& job, const TaskContext& task, Stage stage, bool input_is_ready, Stage next,
               WorkStealingBarrier& barrier) {
  // The input GEMM terms that take about as long as a cache line's round trip between cores.
  constexpr Index kBarrierTerms = 128;
  const Chunk& chunk = *stage.chunk;
  const int k = stage.layer;
  const LayerSlices slices(job, task.get_cell(k), barrier), next_slices(job, task.get_cell(next.layer), barrier);
  for (Index s = 0; s < chunk.steps; ++s) {
    PendingGemm pending_gemm;
    Index end = 0;
    const auto step = [&](int index) {
      if (!s && !input_is_ready) task.compute_input_gemm(chunk, k, {0, chunk.rows()}, slices[index]);
      if (!next.chunk) return Recurrence(task, chunk, k, slices[index]).run_step(s);
      if (!s) task.prepare_input_gemm(*next.chunk, next.layer, next_slices[index]);
      pending_gemm = task.get_pending_gemm(slices[index]);
      const Index terms = pending_gemm.partial.end, first = terms * s / chunk.steps;
      end = terms * (s + 1) / chunk.steps;
      const bool waits = slices.count() > 1 && s + 1 < chunk.steps;  // the last step completes the GEMM
      pending_gemm.partial.first = first, pending_gemm.partial.end = waits ? std::max(first, end - kBarrierTerms) : end;
      Recurrence(task, chunk, k, slices[index]).run_step(s, &pending_gemm);
    };
    const auto overlap_wait = [&](int index) {
      if (!next.chunk || pending_gemm.partial.end == end) return;
      const auto continue_to = [&](Index stop) {
        pending_gemm.partial.first = std::exchange(pending_gemm.partial.end, stop);
        job.kernels->by_dtype[pending_gemm.dtype].multiply_interleaved(nullptr, nullptr, pending_gemm.partial);
      };
      continue_to((pending_gemm.partial.end + end) / 2);
      barrier.prefetch(slices.count()), Recurrence(task, chunk, k, slices[index]).prefetch_h(s);
      continue_to(end);
    };
    barrier.run_phase(slices.count(), step, overlap_wait);
    slices.finish_step(task, chunk, k, s, barrier);
  }
}

// Writes a chunk's y, and the h of the sequences that end in it, for `layers`.
void write_results(const Job& job, const TaskContext& task, const Chunk& chunk, Range layers,
                   WorkStealingBarrier& barrier, bool is_last_task) {
  const int part_count = std::min<Index>(barrier.slice_count(), chunk.rows());
  const auto write = [&](int part) {
    if (layers.end == job.layer_count) task.write_output(chunk, partition_range(chunk.rows(), part, part_count));
    for (int k = layers.first; k < layers.end; ++k) {
      task.write_final_h(chunk, k, partition_range(chunk.get_step_rows(0), part, part_count));
    }
  };
  is_last_task ? barrier.run_last_phase(part_count, write) : barrier.run_phase(part_count, write);
}

}  // namespace

void run_lockstep(const Job& job, const TaskContext& task, WorkStealingBarrier& barrier, bool is_last_task) {
  int slot = 0;
  for (Chunk chunk = task.create_next_chunk(nullptr, slot); !barrier.is_throttled();
       chunk = task.create_next_chunk(&chunk, slot ^= 1)) {
    for (int k = 0; k < job.layer_count; ++k) {
      if (barrier.slice_count() > 1) {
        run_stage(job, task, {&chunk, k}, false, {nullptr, k}, barrier);
      } else {
        task.compute_input_gemm(chunk, k, {0, chunk.rows()}, get_full_slice(task.get_cell(k)));
        run_layer_serially(task, chunk, k);
      }
    }
    write_results(job, task, chunk, {0, job.layer_count}, barrier, is_last_task && task.is_last(chunk));
    if (task.is_last(chunk)) return;
  }
}

void run_interleaved(const Job& job, const TaskContext& task, WorkStealingBarrier& barrier, bool is_last_task) {
  const int slots = job.layer_count + 2;
  Chunk chunks[kMaxCells + 2];
  // Shorten the first chunk, so that the last one consists of full row blocks.
  const Index rows = task.get_dense_row_count();
  chunks[0] = task.create_next_chunk(
      nullptr, 0, rows > job.strategy.max_chunk_rows ? round_up(rows, job.kernels->interleaved_rows) - rows : 0);
  // In iteration t, each layer k runs chunk t - k, so a stage rarely depends on the stage just before it.
  Index iteration = 0;
  const auto get_next_stage = [&](Stage stage) {
    if (stage.layer == job.layer_count - 1 && task.is_last(*stage.chunk)) return Stage{nullptr, stage.layer};
    for (int k = stage.layer + 1;; ++k) {
      if (k == job.layer_count || k > iteration) {
        k = 0, ++iteration;
        chunks[iteration % slots] = task.create_next_chunk(&chunks[(iteration - 1) % slots], iteration % slots);
      }
      if (const Chunk& chunk = chunks[(iteration - k) % slots]; chunk.steps) return Stage{&chunk, k};
    }
  };
  const auto get_stage_slice_count = [&](Stage stage) {
    return LayerSlices(job, task.get_cell(stage.layer), barrier).count();
  };
  bool input_is_ready = false;
  for (Stage stage{chunks, 0}; stage.chunk && !barrier.is_throttled();) {
    const Stage next = get_next_stage(stage);
    const bool interleaves =
        next.chunk && next.chunk != stage.chunk && get_stage_slice_count(next) == get_stage_slice_count(stage);
    run_stage(job, task, stage, input_is_ready, interleaves ? next : Stage{nullptr, stage.layer}, barrier);
    write_results(job, task, *stage.chunk, {stage.layer, stage.layer + 1}, barrier, is_last_task && !next.chunk);
    stage = next, input_is_ready = interleaves;
  }
}

void run_pipeline(const Job& job, const TaskContext& task, WorkStealingBarrier& barrier) {
  const int slots = job.layer_count + 1;
  Chunk chunks[kMaxCells + 1];
  for (Index iteration = 0; !barrier.is_throttled(); ++iteration) {
    const auto get_lagged_chunk = [&](Index lag) {
      return iteration >= lag ? &chunks[(iteration - lag) % slots] : nullptr;
    };
    const Chunk& newest = *get_lagged_chunk(0) = task.create_next_chunk(get_lagged_chunk(1), iteration % slots);
    const int part_count = std::min<Index>(kMaxInputParts, (newest.rows() + kInputPartRows - 1) / kInputPartRows);
    barrier.run_phase(job.layer_count + part_count, [&](int k) {
      if (k >= job.layer_count) {
        const Range rows = partition_range(newest.rows(), k - job.layer_count, part_count, job.kernels->tile_rows);
        return task.compute_input_gemm(newest, 0, rows, get_full_slice(task.get_cell(0)));
      }
      const Chunk* chunk = get_lagged_chunk(k + 1);
      if (!chunk || !chunk->steps) return;
      if (k) task.compute_input_gemm(*chunk, k, {0, chunk->rows()}, get_full_slice(task.get_cell(k)));
      run_layer_serially(task, *chunk, k);
      task.write_final_h(*chunk, k, {0, chunk->get_step_rows(0)});
      if (k == job.layer_count - 1) task.write_output(*chunk, {0, chunk->rows()});
    });
    if (const Chunk* oldest = get_lagged_chunk(job.layer_count); oldest && task.is_last(*oldest)) return;
  }
}

}  // namespace pylstm
