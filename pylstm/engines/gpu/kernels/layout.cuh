// The thread layout of the persistent kernels, which run every step of one layer in one launch.
//
// A group of kBlocks thread blocks holds R in registers and runs kBatch sequences at a time. Each block owns kUnits
// hidden units. kSlices lanes of one warp share a unit: each multiplies kDepth columns, and shuffles add their sums.
// After each step the blocks exchange h (backward: the gate gradients), and that is their only synchronisation.
//
// persistent/tiling.py chooses those constants, EXCHANGE and TENSOR_CORES. With TENSOR_CORES, h is exchanged in
// float16.

constexpr int kThreads = kUnits * kSlices;
constexpr int kUnitsPerWarp = 32 / kSlices;
constexpr int kGroupUnits = kBlocks * kUnits;  // at least kHidden. Padding units publish zeros.
constexpr int kPaddedUnits = kGroupUnits > kSlices* kDepth ? kGroupUnits : kSlices * kDepth;
constexpr int kColumns = kGroupUnits >> TENSOR_CORES;  // 32-bit words that a group exchanges per sequence and value
// Words per row in shared memory. With tensor cores, 16 more avoid bank conflicts.
constexpr int kWidth = TENSOR_CORES ? (kPaddedUnits + 63) / 64 * 32 + 16 : kPaddedUnits;
constexpr int kQuads = kDepth / 4;
constexpr int kReplicas = kSlices / kBatch;  // lanes that end with the sums of the same unit and sequence
constexpr int kPrefetchSteps = 8;
static_assert(kThreads % 32 == 0 && kDepth % 4 == 0 && kWidth % 4 == 0 && kBatch <= kSlices, "invalid tiling");
static_assert(!TENSOR_CORES || (kSlices == 8 && kBatch == 8), "a warp's tile is 4 units by 8 sequences");

// Without tensor cores, adjacent lanes share a slice, so that their 128-bit loads from shared memory are broadcasts.
// With them, the fragment layout of mma.m16n8k16 applies.
struct Lane {
  int index = threadIdx.x % 32;
  int slice = TENSOR_CORES ? index % 4 : index / kUnitsPerWarp;
  int unit = blockIdx.x % kBlocks * kUnits + threadIdx.x / 32 * kUnitsPerWarp +
             (TENSOR_CORES ? index / 4 : index) % kUnitsPerWarp;
  int slot = TENSOR_CORES ? 2 * slice + index / 16 : slice / kReplicas;  // the sequence that this lane finishes
  int replica = slice % kReplicas;                                       // replica 0 writes the results
  bool is_writer = TENSOR_CORES ? unit % 2 == 0 : replica == 0;          // one of the lanes that hold the same word
};

// Locates each step of each sequence among the rows of the kernel's arrays, which are (rows, directions, width).
// The grid is (groups * kBlocks, directions in this launch). Direction 1 runs backwards in time.
struct Rows {
  const int* table;         // (3, batch): state index, length and first row, longest first. Null if dense.
  const int* step_offsets;  // if kPacked, each step's row relative to the sequence's first row
  int batch;
  int step_stride;             // unless kPacked, the rows between consecutive steps
  int steps, sequence_stride;  // if dense, every length, and the rows between consecutive sequences
  int directions;              // in the arrays
  int first_direction;         // of this launch
  int reverse;                 // whether direction 0 runs backwards too
  int padding;

  DEVICE int get_direction() const { return first_direction + blockIdx.y; }
  DEVICE bool runs_backwards() const { return reverse || get_direction() == 1; }
};

// The sequence that a lane finishes.
struct Sequence {
  int step_count;               // of the longest in this tile: every lane takes part in every exchange
  int length = 0;               // 0 for a padding unit or an empty slot
  long long state_offset = -1;  // into (directions, batch, kHidden), or -1 for those
  long long first_row = 0;
  int first_time = 0, time_increment;

  DEVICE Sequence(const Lane& lane, const Rows& rows, int first_rank, bool descending)
      : step_count(rows.table ? rows.table[rows.batch + first_rank] : rows.steps), time_increment(descending ? -1 : 1) {
    const int rank = first_rank + lane.slot;
    if (rank >= rows.batch || lane.unit >= kHidden) return;
    length = rows.table ? rows.table[rows.batch + rank] : rows.steps;
    first_time = descending ? length - 1 : 0;
    const long long start = rows.table ? rows.table[2 * rows.batch + rank] : rank * rows.sequence_stride;
    first_row = start * rows.directions + rows.get_direction();
    state_offset =
        (1ll * rows.get_direction() * rows.batch + (rows.table ? rows.table[rank] : rank)) * kHidden + lane.unit;
  }

  // Returns row * directions + direction for a step in processing order. It is meaningless unless step < length.
  DEVICE long long get_row(const Rows& rows, int step) const {
    const int time = first_time + step * time_increment;
    if (kPacked) return step < length ? first_row + 1ll * rows.step_offsets[time] * rows.directions : 0;
    return first_row + 1ll * time * (rows.step_stride * rows.directions);
  }
};
