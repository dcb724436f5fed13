// The persistent forward kernel. layout.cuh describes its threads and the rows of its arrays.

struct Arguments {
  const Stored* R[2];
  CellVectors vectors[2];
  Stored* gates;              // rows of (kGates, kHidden): W x. If kTraining, overwritten with the activated gates.
  const Stored *h0, *c0;      // (directions, batch, kHidden), or null for zeros
  Stored *h_last, *c_last;    // the same shape
  Stored *y, *cell_states;    // rows of kHidden: h and c after each step. Either may be null.
  float *previous_h, *saved;  // if kTraining, rows of kHidden: h before each step, and what Unit::update returns
  unsigned long long* mailboxes;
  Rows rows;
};

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, 1) run_kernel(const Arguments arguments) {
  const Lane lane;
  const Rows& rows = arguments.rows;
  const bool is_second = rows.get_direction() == 1;
  const RecurrentProduct product(lane, is_second ? arguments.R[1] : arguments.R[0]);
  const Unit constants(is_second ? arguments.vectors[1] : arguments.vectors[0], min(lane.unit, kHidden - 1));
  Exchange<1> exchange(arguments.mailboxes);
  Stored* const gates = arguments.gates + lane.unit;

#pragma unroll 1
  for (int rank = blockIdx.x / kBlocks * kBatch; rank < rows.batch; rank += gridDim.x / kBlocks * kBatch) {
    const Sequence sequence(lane, rows, rank, rows.runs_backwards());
    const bool has_state = sequence.state_offset >= 0;
    float h = has_state && arguments.h0 ? float(arguments.h0[sequence.state_offset]) : 0;
    float c = kIsLstm && has_state && arguments.c0 ? float(arguments.c0[sequence.state_offset]) : 0;
    Stored next_gates[kGates] = {};
    const auto load_gates = [&](int step, long long row, long long prefetched_row) {
#pragma unroll
      for (int g = 0; g < kGates; ++g) {
        if (step + kPrefetchSteps < sequence.length) prefetch_l2(gates + (prefetched_row * kGates + g) * kHidden);
        if (step < sequence.length) next_gates[g] = gates[(row * kGates + g) * kHidden];
      }
    };
    long long next_row = sequence.get_row(rows, 0);
    load_gates(0, next_row, sequence.get_row(rows, kPrefetchSteps));

#pragma unroll 1
    for (int step = 0; step < sequence.step_count; ++step) {
      const long long row = next_row, prefetched_row = sequence.get_row(rows, step + 1 + kPrefetchSteps);
      next_row = sequence.get_row(rows, step + 1);
      const float4* const all_h = exchange.gather(lane, {product.encode(lane, h)});
      float z[kGates], recurrent[kGates], new_h = h, new_c = c;
#pragma unroll
      for (int g = 0; g < kGates; ++g) z[g] = next_gates[g];
      load_gates(step + 1, next_row, prefetched_row);

      product.multiply(lane, all_h, recurrent);
      const float saved = constants.update(z, recurrent, new_h, new_c);
      if (step < sequence.length) {
        if (lane.replica == 0) {
          const long long offset = row * kHidden + lane.unit;
          if (arguments.y) arguments.y[offset] = new_h;
          if (kIsLstm && arguments.cell_states) arguments.cell_states[offset] = new_c;
          if (kTraining) {
            arguments.previous_h[offset] = h, arguments.saved[offset] = saved;
#pragma unroll
            for (int g = 0; g < kGates; ++g) gates[(row * kGates + g) * kHidden] = z[g];
          }
        }
        h = new_h, c = new_c;
      }
    }
    if (has_state && lane.replica == 0) {
      arguments.h_last[sequence.state_offset] = h;
      if (kIsLstm) arguments.c_last[sequence.state_offset] = c;
    }
  }
  exchange.finish();
}
