// The persistent backward kernel, for plain cells in float32. It runs the steps of forward.cu in the opposite order.
// The gradients of x, W, R and the biases are matrix products and sums of its results.

struct Arguments {
  const float* R[2];
  const float *gates, *previous_h, *saved;  // as forward.cu wrote them
  const float* dy;                          // rows of kHidden, or null for zeros
  const float *dh_last, *dc_last;           // (directions, batch, kHidden), or null for zeros
  float *dh0, *dc0;                         // the same shape
  // Like gates: the gradients of W x and of R h. They differ only in a GRU's n gate, so an LSTM writes d_input alone.
  float *d_input, *d_recurrent;
  unsigned long long* mailboxes;
  Rows rows;
};

// What one step reads from global memory.
struct StepInputs {
  float z[kGates] = {}, saved = 0, previous_h = 0, dy = 0;

  DEVICE void load(const Arguments& arguments, long long row, int unit) {
#pragma unroll
    for (int g = 0; g < kGates; ++g) z[g] = __ldg(arguments.gates + (row * kGates + g) * kHidden + unit);
    saved = __ldg(arguments.saved + row * kHidden + unit);
    if (arguments.dy) dy = __ldg(arguments.dy + row * kHidden + unit);
    if (!kIsLstm) previous_h = __ldg(arguments.previous_h + row * kHidden + unit);
  }

  static DEVICE void prefetch(const Arguments& arguments, long long row, int unit) {
#pragma unroll
    for (int g = 0; g < kGates; ++g) prefetch_l2(arguments.gates + (row * kGates + g) * kHidden + unit);
    prefetch_l2(arguments.saved + row * kHidden + unit);
    if (arguments.dy) prefetch_l2(arguments.dy + row * kHidden + unit);
    if (!kIsLstm) prefetch_l2(arguments.previous_h + row * kHidden + unit);
  }

  // Writes the gradient of R h to dz, and moves dh and dc to before the step, except for the term R^T dz of dh.
  // Returns the gradient of W x for the candidate gate.
  DEVICE float differentiate(float (&dz)[kGates], float& dh, float& dc) const {
    const float d_output = dh + dy;
    if (!kIsLstm) {
      const float d_candidate = d_output * (1 - z[1]) * (1 - z[2] * z[2]);
      dz[0] = d_candidate * saved * z[0] * (1 - z[0]);
      dz[1] = d_output * (previous_h - z[2]) * z[1] * (1 - z[1]);
      dz[2] = d_candidate * z[0];
      dh = d_output * z[1];
      return d_candidate;
    }
    const float o = z[kLastGate], tanh_c = activation::tanh(z[1] * saved + z[0] * z[2]);
    dc = fmaf(d_output * o, 1 - tanh_c * tanh_c, dc);
    dz[0] = dc * z[2] * z[0] * (1 - z[0]);
    dz[1] = dc * saved * z[1] * (1 - z[1]);
    dz[2] = dc * z[0] * (1 - z[2] * z[2]);
    dz[kLastGate] = d_output * tanh_c * o * (1 - o);
    dc *= z[1], dh = 0;
    return dz[2];
  }
};

// Returns this lane's entry of R^T dz.
DEVICE float multiply_transposed(const float4 (&weights)[kGates][kQuads], const float4* all_dz) {
  float sums[kBatch][1];
#pragma unroll
  for (int n = 0; n < kBatch; ++n) {
    float chains[kGates] = {};
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int g = 0; g < kGates; ++g) {
        chains[g] = add_dot_product(weights[g][q], all_dz[(n * kGates + g) * kWidth / 4 + q * kSlices], chains[g]);
      }
    }
    sums[n][0] = chains[0] + chains[1] + (kIsLstm ? chains[2] + chains[kLastGate] : chains[2]);
  }
  reduce_slices<kSlices>(sums);
  return sums[0][0];
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, 1) run_kernel(const Arguments arguments) {
  const Lane lane;
  const Rows& rows = arguments.rows;
  float4 weights[kGates][kQuads];
  load_weights<true>(weights, lane, rows.get_direction() == 1 ? arguments.R[1] : arguments.R[0]);
  Exchange<kGates> exchange(arguments.mailboxes);

#pragma unroll 1
  for (int rank = blockIdx.x / kBlocks * kBatch; rank < rows.batch; rank += gridDim.x / kBlocks * kBatch) {
    const Sequence sequence(lane, rows, rank, !rows.runs_backwards());
    const bool has_state = sequence.state_offset >= 0;
    float dh = has_state && arguments.dh_last ? arguments.dh_last[sequence.state_offset] : 0;
    float dc = kIsLstm && has_state && arguments.dc_last ? arguments.dc_last[sequence.state_offset] : 0;
    long long next_row = sequence.get_row(rows, 0);
    StepInputs inputs;
    if (sequence.length) inputs.load(arguments, next_row, lane.unit);

#pragma unroll 1
    for (int step = 0; step < sequence.step_count; ++step) {
      const long long row = next_row, prefetched_row = sequence.get_row(rows, step + 1 + kPrefetchSteps);
      next_row = sequence.get_row(rows, step + 1);
      const bool is_active = step < sequence.length;
      float dz[kGates] = {};
      if (is_active) {
        const float d_candidate = inputs.differentiate(dz, dh, dc);
        if (lane.replica == 0) {
#pragma unroll
          for (int g = 0; g < kGates; ++g) {
            const long long offset = (row * kGates + g) * kHidden + lane.unit;
            arguments.d_input[offset] = g == 2 ? d_candidate : dz[g];
            if (!kIsLstm) arguments.d_recurrent[offset] = dz[g];
          }
        }
      }
      if (step + 1 + kPrefetchSteps < sequence.length) StepInputs::prefetch(arguments, prefetched_row, lane.unit);
      if (step + 1 < sequence.length) inputs.load(arguments, next_row, lane.unit);
      const float product = multiply_transposed(weights, exchange.gather(lane, dz) + lane.slice);
      if (is_active) dh += product;
    }
    if (has_state && lane.replica == 0) {
      arguments.dh0[sequence.state_offset] = dh;
      if (kIsLstm) arguments.dc0[sequence.state_offset] = dc;
    }
  }
  exchange.finish();
}
