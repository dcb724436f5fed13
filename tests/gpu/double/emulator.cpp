// Runs CUDA threads as coroutines, and a seeded scheduler picks one warp at a time. It checks indexing and the exchange
// protocols under many orders. It cannot show speed or the effects of a weak memory model.
#undef _FORTIFY_SOURCE  // its longjmp rejects a jump to another stack
#include "emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

namespace emulator {
ThreadContext* current;
Index grid_size, block_size;

namespace {

constexpr unsigned kWarpSize = 32, kStackBytes = 64 << 10;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct TransactionBarrier {
  int pending_bytes, arrived, phase;
};

struct Warp {
  Barrier barrier;
  unsigned registers[2][kWarpSize][6];  // alternating, so that one barrier per collective operation is enough
};

struct Block {
  std::vector<float4> memory;
  std::vector<Warp> warps;
  Barrier barrier, cluster_barrier;
  TransactionBarrier transactions[2];
  unsigned running_threads;
};

struct Thread : ThreadContext {
  jmp_buf continuation;
  Block* block;
  bool is_done;
  const Barrier* awaited_barrier;  // null if it is runnable
  unsigned awaited_generation;
};

std::deque<Thread> threads;  // coroutines, reused by later launches
jmp_buf scheduler;
unsigned cluster_size, random_state = 1;
void (*kernel)(const void*);
const void* arguments;

Thread& get_thread() { return *static_cast<Thread*>(current); }
Block* get_cluster() { return get_thread().block - blockIdx.x % cluster_size; }
unsigned draw_random() { return (random_state = random_state * 1664525 + 1013904223) >> 8; }

void require(bool condition) {
  if (!condition) std::abort();
}

void wait_at_barrier(Barrier& barrier, unsigned thread_count) {
  if (++barrier.arrived == thread_count) return barrier.arrived = 0, void(++barrier.generation);
  get_thread().awaited_barrier = &barrier, get_thread().awaited_generation = barrier.generation;
  yield_thread();
}

// Publishes up to six words for this lane, and returns every lane's.
const auto& share_with_warp(std::initializer_list<unsigned> words) {
  Warp& warp = get_thread().block->warps[threadIdx.x / kWarpSize];
  auto& registers = warp.registers[warp.barrier.generation % 2];
  std::copy(words.begin(), words.end(), registers[threadIdx.x % kWarpSize]);
  wait_at_barrier(warp.barrier, kWarpSize);
  return registers;
}

void update_barrier(TransactionBarrier& barrier, int bytes, int arrivals) {
  barrier.pending_bytes += bytes, barrier.arrived += arrivals;
  require(barrier.arrived <= 1);
  if (barrier.arrived && !barrier.pending_bytes) barrier.arrived = 0, barrier.phase ^= 1;
}

void run_coroutine() {
  for (;;) {
    yield_thread();
    kernel(arguments);
    get_thread().is_done = true, --get_thread().block->running_threads;
  }
}

void add_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = std::malloc(kStackBytes), context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_coroutine, 0);
  current = &threads.emplace_back();
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns whether the thread has just finished.
bool resume_thread(Thread& thread) {
  const Barrier* barrier = thread.awaited_barrier;
  if (thread.is_done || (barrier && barrier->generation == thread.awaited_generation)) return false;
  thread.awaited_barrier = nullptr, current = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.continuation, 1);
  return get_thread().is_done;
}

// Runs consecutive blocks concurrently. Their shared memory starts as NaN.
void run_blocks(unsigned first_block, unsigned block_count, unsigned shared_bytes) {
  const unsigned thread_count = block_count * block_size.x;
  const float nan = __builtin_nanf("");
  std::vector<Block> blocks(block_count);
  while (threads.size() < thread_count) add_thread();
  for (unsigned index = 0; index < block_count; ++index) {
    Block& block = blocks[index];
    block.memory.assign(shared_bytes / sizeof(float4), {nan, nan, nan, nan});
    block.warps.resize(block_size.x / kWarpSize), block.running_threads = block_size.x;
    for (unsigned rank = 0; rank < block_size.x; ++rank) {
      Thread& thread = threads[index * block_size.x + rank];
      thread.thread_index = {rank, 0}, thread.memory = block.memory.data();
      thread.block_index = {(first_block + index) % grid_size.x, (first_block + index) / grid_size.x};
      thread.block = &block, thread.is_done = false, thread.awaited_barrier = nullptr;
    }
  }
  for (unsigned running = thread_count; running;) {
    const unsigned first_thread = draw_random() % (thread_count / kWarpSize) * kWarpSize;
    for (unsigned turn = 0, turn_count = kWarpSize << draw_random() % 6; turn < turn_count; ++turn) {
      running -= resume_thread(threads[first_thread + turn % kWarpSize]);
    }
  }
}

}  // namespace

void yield_thread() {
  if (!_setjmp(get_thread().continuation)) _longjmp(scheduler, 1);
}

void send_words(int block, unsigned address, const float* words, unsigned byte_count, unsigned barrier) {
  require(block >= 0 && unsigned(block) < cluster_size);
  Block& target = get_cluster()[block];
  require(target.running_threads && address % byte_count == 0);
  require(address + byte_count <= sizeof(float4) * target.memory.size());
  std::memcpy(reinterpret_cast<char*>(target.memory.data()) + address, words, byte_count);
  update_barrier(target.transactions[barrier / 8], -int(byte_count), 0);
}

// Only a cluster or a cooperative launch has several blocks resident at once, as CUDA guarantees nothing more.
void run_grid(const unsigned* config, unsigned cluster_blocks, void (*function)(const void*), const void* bytes) {
  grid_size = {config[0], config[1]}, block_size = {config[2], 1};
  cluster_size = cluster_blocks, kernel = function, arguments = bytes;
  const unsigned block_count = grid_size.x * grid_size.y, resident_count = config[4] ? block_count : cluster_size;
  require(grid_size.x % cluster_size == 0 && block_size.x % kWarpSize == 0);
  for (unsigned first = 0; first < block_count; first += resident_count) run_blocks(first, resident_count, config[3]);
}

}  // namespace emulator

using namespace emulator;

struct HalfPair {
  Half values[2];
};

void __syncthreads() { wait_at_barrier(get_thread().block->barrier, block_size.x); }
void sync_cluster() { wait_at_barrier(get_cluster()->cluster_barrier, cluster_size * block_size.x); }
void init_barrier(unsigned barrier) { get_thread().block->transactions[barrier / 8] = {}; }

void expect_bytes(unsigned barrier, unsigned byte_count) {
  update_barrier(get_thread().block->transactions[barrier / 8], byte_count, 1);
}

bool try_wait(unsigned barrier, unsigned parity) {
  yield_thread();
  return get_thread().block->transactions[barrier / 8].phase != int(parity);
}

float __shfl_xor_sync(unsigned, float value, int mask) {
  const unsigned source_lane = threadIdx.x % kWarpSize ^ mask;
  return __uint_as_float(share_with_warp({__float_as_uint(value)})[source_lane][0]);
}

bool __all_sync(unsigned, bool value) {
  for (const auto& lane : share_with_warp({value})) value &= lane[0];
  return value;
}

unsigned pack_halves(float low, float high) { return __builtin_bit_cast(unsigned, HalfPair{{Half(low), Half(high)}}); }

// mma.m16n8k16, with the fragment layout of the PTX manual.
void multiply_tile(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const int lane = threadIdx.x % kWarpSize;
  const auto& warp = share_with_warp({a[0], a[1], a[2], a[3], b0, b1});
  const auto get_element = [&](int group, int word, int k) {
    return float(__builtin_bit_cast(HalfPair, warp[4 * group + k % 8 / 2][word]).values[k % 2]);
  };
  for (int entry = 0; entry < 4; ++entry) {
    for (int k = 0; k < 16; ++k) {
      sums[entry] +=
          get_element(lane / 4, entry / 2 + k / 8 * 2, k) * get_element(lane % 4 * 2 + entry % 2, 4 + k / 8, k);
    }
  }
}
