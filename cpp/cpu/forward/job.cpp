// Divides a job into tasks, one per direction and subset of the sequences, and runs them on thread groups.
#include "job.h"

#include <numeric>

#include "../threads/pool.h"
#include "task.h"

namespace pylstm {
namespace {

Index count_active_sequences(const Plan& plan, Index step) {
  if (!plan.lengths) return plan.length > step ? plan.count : 0;
  return std::partition_point(plan.lengths, plan.lengths + plan.count, [&](Index n) { return n > step; }) -
         plan.lengths;
}

// The thread groups and their tasks.
struct TaskPartition : BatchPartition {
  int slice_count, group_count;
  Index task_count;

  TaskPartition(const Job& job, Index sequences, int threads) {
    count = sequences, slice_count = std::min(job.strategy.slice_count, threads);
    group_count = std::min<Index>(threads / slice_count, count * job.direction_count);
    shard_count = std::min<Index>(group_count / std::gcd(group_count, job.direction_count), count);
    round_count = ceil_div(count, shard_count * job.strategy.max_sequences);
    task_count = round_count * shard_count * job.direction_count;
    equal_lengths = job.plan.get_length(count - 1) >= std::min(job.end_step, job.plan.get_length(0));
  }

  Subset get_subset(Index task, int direction_count) const {
    return BatchPartition::get_subset(task % direction_count, task / direction_count % shard_count,
                                      task / direction_count / shard_count);
  }
};

// All that a worker reads is contiguous, so that it can be prefetched from the caller's cache at once.
struct Context {
  Job job;
  TaskPartition partition;
  Schedule schedule;
  int progress_count;  // per group
  SliceProgress* progress;
  char *group_memory, *thread_memory;
  Scratch scratch;
  alignas(kFalseSharingBytes) std::atomic<Index> next_task{1};
};

void run_worker(void* opaque, int thread) {
  Context& context = *static_cast<Context*>(opaque);
  const char* const end = reinterpret_cast<const char*>(context.scratch.layers + 2);
  for (const char* line = static_cast<char*>(opaque); thread && line < end; line += kCacheLineBytes) {
    __builtin_prefetch(line);
  }
  const int slice_count = context.partition.slice_count, group_count = context.partition.group_count;
  const Index task_count = context.partition.task_count;
  const auto run_task = [&](Index task, int group, WorkStealingBarrier& barrier) {
    const Subset subset = context.partition.get_subset(task, context.job.direction_count);
    if (subset.count < 1) return;
    const TaskContext task_context(
        context.job, context.scratch, subset, context.group_memory + group * context.scratch.shared.size,
        context.thread_memory + thread * context.scratch.thread.size, context.schedule == kPipeline ? 1 : slice_count);
    if (context.schedule == kPipeline) return run_pipeline(context.job, task_context, barrier);
    (context.schedule == kInterleaved ? run_interleaved : run_lockstep)(context.job, task_context, barrier,
                                                                        task + group_count >= task_count);
  };
  if (slice_count == 1) {  // dynamic scheduling: any idle thread takes the next task
    WorkStealingBarrier serial_barrier(nullptr, 1, thread, group_count);
    for (Index task = thread ? context.next_task++ : 0; task < task_count; task = context.next_task++) {
      run_task(task, thread, serial_barrier);
    }
    return;
  }
  // The caller then joins every other group, since that group's workers may never have started.
  for (int group = thread / slice_count; group < (thread ? thread / slice_count + 1 : group_count); ++group) {
    WorkStealingBarrier barrier(context.progress + group * context.progress_count, slice_count, thread,
                                group_count * slice_count);
    for (Index task = group; task < task_count && !barrier.is_throttled(); task += group_count) {
      run_task(task, group, barrier);
    }
  }
}

thread_local CachedBuffer scratch_memory, layer_outputs;

// The strategy's schedule, or kLockstep where that does not apply.
Schedule select_schedule(const Job& job, int slice_count) {
  if (job.strategy.schedule == kPipeline) return slice_count > 1 ? kPipeline : kLockstep;
  const auto has_residual = [](const Cell* cell) { return cell->has_residual(); };
  const bool interleaves = job.strategy.schedule == kInterleaved &&
                           std::none_of(job.cells, job.cells + job.layer_count * job.direction_count, has_residual);
  return interleaves ? kInterleaved : kLockstep;
}

// A unidirectional stack, or one bidirectional layer.
void run_fused_layers(const Job& job, Index count, ThreadLease& lease) {
  const TaskPartition partition(job, count, lease.size());
  const int threads = partition.group_count * partition.slice_count;
  const Schedule schedule = select_schedule(job, partition.slice_count);
  const bool pipelined = schedule == kPipeline;
  const int progress_count = pipelined                   ? job.layer_count + kMaxInputParts
                             : partition.slice_count > 1 ? partition.slice_count
                                                         : 0;
  const Index sequences = partition.max_sequences();
  const Index steps = std::min(job.end_step, job.plan.max_length()) - job.first_step;
  // A short last chunk would cost a full pass over W, so a call of up to 1.5 chunks runs as one chunk.
  const Index all_rows = sequences * std::min(steps, 2 * job.strategy.max_chunk_rows);
  const Index rows =
      std::max(sequences, 2 * all_rows <= 3 * job.strategy.max_chunk_rows ? all_rows : job.strategy.max_chunk_rows);
  Context context{
      job,     partition, schedule, progress_count,
      nullptr, nullptr,   nullptr,  {job, sequences, rows, pipelined ? 1 : partition.slice_count, schedule}};

  Layout layout;
  const Index progress = layout.allocate(partition.group_count * progress_count * sizeof(SliceProgress));
  const Index group_offset = layout.allocate(partition.group_count * context.scratch.shared.size);
  const Index thread_offset = layout.allocate(threads * context.scratch.thread.size);
  char* base = scratch_memory.reserve(layout.size);
  context.progress = reinterpret_cast<SliceProgress*>(base + progress), context.group_memory = base + group_offset,
  context.thread_memory = base + thread_offset;
  std::uninitialized_default_construct_n(context.progress, partition.group_count * progress_count);
  lease.run(threads, run_worker, &context);
  scratch_memory.trim();
}

// Bidirectional layers run in sequence, since each needs the complete output of the previous one.
void run_layer_by_layer(const Job& job, Index count, Index rows, ThreadLease& lease) {
  Index max_width = 0;
  for (int k = 1; k < job.layer_count; ++k) max_width = std::max(max_width, job.cells[2 * k]->input_size);
  const double bytes = static_cast<double>(rows) * max_width * get_byte_size(job.real);
  constexpr double kMaxBytes = 1e15;  // exceeds any memory, and fits an Index
  if (bytes > kMaxBytes) throw std::bad_alloc();
  const Index buffer_bytes = round_up(bytes, kFalseSharingBytes);
  char* outputs = layer_outputs.reserve(buffer_bytes * std::min(job.layer_count - 1, 2));
  Job layer = job;
  layer.layer_count = 1;
  for (int k = 0; k < job.layer_count; ++k, layer.cells += 2, layer.states += 2, layer.x = layer.y) {
    layer.y = k == job.layer_count - 1 ? job.y : outputs + k % 2 * buffer_bytes;
    run_fused_layers(layer, count, lease);
  }
  layer_outputs.trim();
}

}  // namespace

void run_forward(const Job& job, Index rows) {
  const Index count = job.first_step < job.end_step ? count_active_sequences(job.plan, job.first_step) : 0;
  if (!count) return;
  ThreadLease lease(job.strategy.thread_count, job.strategy.serial_seconds, job.strategy.slice_count > 1);
  const FloatModeGuard float_modes;
  job.direction_count == 2 && job.layer_count > 1 ? run_layer_by_layer(job, count, rows, lease)
                                                  : run_fused_layers(job, count, lease);
}

}  // namespace pylstm
