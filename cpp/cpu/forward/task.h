// The time loop: the three schedules by which a thread group runs a subset of the sequences through one direction.
#pragma once

#include "../threads/barrier.h"
#include "recurrence.h"

namespace pylstm {

// A pipeline divides the first input GEMM into parts, which idle threads claim.
constexpr int kMaxInputParts = 8, kInputPartRows = 12;

// Every thread of a group calls one of these for the same subset. If `is_last_task`, the group's scratch memory is not
// reused afterwards.

// Chunk by chunk and layer by layer, with each thread computing a slice of the hidden units. Also for one thread.
void run_lockstep(const Job& job, const TaskContext& task, WorkStealingBarrier& barrier, bool is_last_task);

// As run_lockstep, but each chunk's input GEMM is computed during the preceding steps: interleaved with R h, and during
// barrier waits. Best for very small batches.
void run_interleaved(const Job& job, const TaskContext& task, WorkStealingBarrier& barrier, bool is_last_task);

// Runs all layers concurrently, each one chunk behind the previous layer, with the first input GEMM one chunk ahead.
// There is one barrier per chunk, so this suits steps that are too short to divide among threads.
void run_pipeline(const Job& job, const TaskContext& task, WorkStealingBarrier& barrier);

}  // namespace pylstm
