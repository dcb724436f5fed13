// The three protocols by which the blocks of a group exchange values after each step.

#define EXCHANGE_BLOCK 0    // one block: shared memory and __syncthreads
#define EXCHANGE_CLUSTER 1  // sm_90: st.async into each block's shared memory, counted by an mbarrier
#define EXCHANGE_GLOBAL 2   // any GPU, cooperative launch: (value, tag) pairs in global memory, polled by the readers

#if EXCHANGE == EXCHANGE_CLUSTER
#define CLUSTER_DIMS __cluster_dims__(kBlocks, 1, 1)
#else
#define CLUSTER_DIMS
#endif

[[maybe_unused]] constexpr unsigned kMaxPolls = 1u << 26;  // a lost message traps instead of hanging the GPU

// All-gather of kValues floats for each (sequence, unit), into a (kBatch, kValues, kWidth) array in every block.
//
// Two buffers alternate. That is enough: a warp can publish round r + 2 only after it has received round r + 1 from
// every warp of the group, and each of those had finished reading round r before it published round r + 1.
template <int kValues>
struct Exchange {
  static constexpr int kBufferFloats = kBatch * kValues * kWidth;
  static constexpr int kEntries = kBatch * kValues * kColumns;
  float* const buffers = reinterpret_cast<float*>(shared_memory) + 4;  // two mbarriers come first
  unsigned long long* mailbox;  // (2, kEntries) for this group, zeroed by the host
  unsigned round = 0;

  DEVICE explicit Exchange(unsigned long long* mailboxes)
      : mailbox(mailboxes + 2ull * kEntries * ((blockIdx.y * gridDim.x + blockIdx.x) / kBlocks)) {
    for (int index = threadIdx.x; index < 2 * kBufferFloats; index += kThreads) buffers[index] = 0;
#if EXCHANGE == EXCHANGE_CLUSTER
    if (threadIdx.x < 2) init_barrier(8 * threadIdx.x);
    sync_cluster();
#else
    __syncthreads();
#endif
  }

  // Returns the gathered array. It stays valid until the next call but one.
  DEVICE const float4* gather(const Lane& lane, const float (&values)[kValues]) {
    const unsigned parity = round & 1;
    float* const buffer = buffers + parity * kBufferFloats;
    [[maybe_unused]] const int offset = lane.slot * kValues * kWidth + (lane.unit >> TENSOR_CORES);
#if EXCHANGE == EXCHANGE_BLOCK
    if (lane.is_writer) {
#pragma unroll
      for (int v = 0; v < kValues; ++v) buffer[offset + v * kWidth] = values[v];
    }
    __syncthreads();
#elif EXCHANGE == EXCHANGE_CLUSTER
    constexpr int kSenders = TENSOR_CORES ? 2 : kReplicas;  // lanes that hold the same word
    const int sender = TENSOR_CORES ? lane.unit % 2 : lane.replica;
    const unsigned barrier = 8 * parity, address = 16 + 4 * (parity * kBufferFloats + offset);
#pragma unroll
    for (int first = 0; first < kBlocks; first += kSenders) {  // the senders divide the target blocks
      const int target = first + sender;
      if (kBlocks % kSenders != 0 && target >= kBlocks) break;
#pragma unroll
      for (int v = 0; v < kValues; ++v) store_to_block(target, address + 4 * v * kWidth, values[v], barrier);
    }
    if (threadIdx.x == 0) expect_bytes(barrier, 4 * kEntries);
    for (unsigned polls = 0; !try_wait(barrier, round >> 1 & 1);) {
      if (++polls == kMaxPolls) __trap();
    }
#else
    // An aligned 64-bit access is atomic, so a matching tag proves the value beside it, with no fence.
    unsigned long long* const entries = mailbox + parity * kEntries;
    const unsigned tag = round + 1;
    if (lane.is_writer) {
#pragma unroll
      for (int v = 0; v < kValues; ++v) {
        const unsigned long long entry = static_cast<unsigned long long>(tag) << 32 | __float_as_uint(values[v]);
        store_relaxed(entries + (lane.slot * kValues + v) * kColumns + (lane.unit >> TENSOR_CORES), entry);
      }
    }
    constexpr int kPairs = kEntries / 2, kPairsPerThread = (kPairs + kThreads - 1) / kThreads;
    constexpr int kInFlight = kPairsPerThread < 8 ? kPairsPerThread : 8;
    // Both loops must be uniform across the warp. After a loop that lanes leave one by one, ptxas 13.0 may omit the
    // reconvergence before __syncthreads, and it removes a __syncwarp there.
#pragma unroll 1
    for (int base = 0; base < kPairs; base += kInFlight * kThreads) {
      const int first = base + threadIdx.x;
      unsigned long long pairs[kInFlight][2];
      for (unsigned polls = 0;;) {
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          load_pair_relaxed(pairs[k], entries + 2 * min(first + k * kThreads, kPairs - 1));
        }
        bool complete = true;
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) complete &= pairs[k][0] >> 32 == tag && pairs[k][1] >> 32 == tag;
        if (__all_sync(kFullWarp, complete)) break;
        if (++polls == kMaxPolls) __trap();
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int entry = 2 * (first + k * kThreads);
        if (entry >= kEntries) break;
        *reinterpret_cast<float2*>(buffer + entry / kColumns * kWidth + entry % kColumns) =
            make_float2(__uint_as_float(pairs[k][0]), __uint_as_float(pairs[k][1]));
      }
    }
    __syncthreads();
#endif
    ++round;
    return reinterpret_cast<const float4*>(buffer);
  }

  // A block of a cluster must not exit while another can still address its shared memory.
  DEVICE void finish() {
#if EXCHANGE == EXCHANGE_CLUSTER
    sync_cluster();
#endif
  }
};
