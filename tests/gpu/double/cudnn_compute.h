// The cuDNN double's arithmetic. It sums in double, and rounds where the real library may.
#pragma once

#include <cmath>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cudnn_model.h"

// One forward call. The backward pass runs it again, with no outputs.
struct Job {
  Rnn rnn;
  Data x_data, y_data;
  WeightLayout layout;
  const void *x, *hx, *cx, *weights;
  void *y, *hy, *cy, *work;
  size_t work_bytes;
};

struct Gradients {
  const void *dy, *dhy, *dcy;
  void *dx, *dhx, *dcx;
  double* weights;  // in the layout of the weights
};

template <class T>
class Computation {
 public:
  Computation(Job& job, bool training)
      : job_(job), rnn_(job.rnn), rows_(job.x_data.get_step_rows()), training_(training) {}

  void forward() {
    inputs_ = {load(job_.x, 0, rows_.back() * rnn_.input)};
    for (int layer = 0; layer < rnn_.layers; ++layer) {
      Values upper_rows(rows_.back() * job_.y_data.width,
                        NAN);  // no padding value is ever set, so padding is undefined
      for (int direction = 0; direction < rnn_.directions(); ++direction) {
        forward_cell(layer * rnn_.directions() + direction, direction, inputs_.back(), upper_rows);
      }
      inputs_.push_back(std::move(upper_rows));
    }
    store(inputs_.back(), job_.y, 0);
  }

  void backward(const Gradients& d) {
    Values upper_rows = load(d.dy, 0, inputs_.back().size());
    for (int layer = rnn_.layers - 1; layer >= 0; --layer) {
      Values lower_rows(inputs_[layer].size());
      for (int direction = rnn_.directions() - 1; direction >= 0; --direction) {
        backward_cell(layer * rnn_.directions() + direction, direction, inputs_[layer], upper_rows, lower_rows, d);
      }
      upper_rows.swap(lower_rows);
    }
    store(upper_rows, d.dx, 0);
  }

 private:
  using Values = std::vector<double>;

  struct Step {
    size_t row;
    Values h, c;            // before the step
    Values from_x, from_h;  // W x + bias and R h + recurrent bias
    Values unprojected;
  };

  void forward_cell(int cell, bool reverse, const Values& input, Values& output) {
    const size_t H = rnn_.hidden, P = rnn_.output, I = input.size() / rows_.back();
    const Values W = round_factors(blocks(cell, 0, false)), R = round_factors(blocks(cell, 1, false));
    const Values projection = round_factors(blocks(cell, 2, false));
    const Values bias = blocks(cell, 0, true), recurrent_bias = blocks(cell, 1, true);
    for (size_t b = 0, B = job_.x_data.batch(); b < B; ++b) {
      Values h = load(job_.hx, (cell * B + b) * P, P), c = load(job_.cx, (cell * B + b) * H, H);
      for (int t = 0, length = job_.x_data.lengths[b]; t < length; ++t) {
        const size_t row = rows_[reverse ? length - 1 - t : t] + b;
        Step step{row, h, c, bias, recurrent_bias, Values(H)};
        add_product(W, &input[row * I], I, step.from_x);
        add_product(R, h.data(), P, step.from_h);
        for (size_t k = 0; k < H; ++k) step.unprojected[k] = T(rnn_.cell == kLstm ? lstm(step, k, c[k]) : gru(step, k));
        h = P == H ? step.unprojected : Values(P);
        if (P != H) add_product(projection, step.unprojected.data(), H, h);
        for (size_t k = 0; k < P; ++k) output[row * job_.y_data.width + reverse * P + k] = h[k] = T(h[k]);
        if (training_) steps_.push_back(std::move(step));
      }
      store(h, job_.hy, (cell * B + b) * P), store(c, job_.cy, (cell * B + b) * H);
    }
  }

  // Takes the steps from the end of `steps_`, in the opposite order to `forward_cell`.
  void backward_cell(int cell, bool reverse, const Values& input, const Values& upper_rows, Values& lower_rows,
                     const Gradients& d) {
    const size_t H = rnn_.hidden, P = rnn_.output, I = input.size() / rows_.back(), B = job_.x_data.batch();
    const Values W = blocks(cell, 0, false), R = blocks(cell, 1, false), projection = blocks(cell, 2, false);
    for (size_t b = B; b-- > 0;) {
      Values dh = load(d.dhy, (cell * B + b) * P, P), dc = load(d.dcy, (cell * B + b) * H, H);
      for (int t = 0; t < job_.x_data.lengths[b]; ++t, steps_.pop_back()) {
        const Step& step = steps_.back();
        for (size_t k = 0; k < P; ++k) dh[k] += upper_rows[step.row * job_.y_data.width + reverse * P + k];
        Values d_out = P == H ? dh : Values(H), d_from_x(W.size() / I), d_from_h(d_from_x.size());
        if (P != H) propagate(cell, 2, projection, dh, step.unprojected.data(), d_out.data(), d.weights);
        dh.assign(P, 0);
        for (size_t k = 0; k < H; ++k) {
          if (rnn_.cell == kLstm) lstm_derivatives(step, k, d_out[k], dc[k], d_from_x);
          if (rnn_.cell == kGru) dh[k] = gru_derivatives(step, k, d_out[k], d_from_x, d_from_h);
        }
        propagate(cell, 0, W, d_from_x, &input[step.row * I], &lower_rows[step.row * I], d.weights);
        propagate(cell, 1, R, rnn_.cell == kLstm ? d_from_x : d_from_h, step.h.data(), dh.data(), d.weights);
      }
      store(dh, d.dhx, (cell * B + b) * P), store(dc, d.dcx, (cell * B + b) * H);
    }
  }

  double sum(const Step& step, int gate, size_t k, double reset = 1) const {
    return T((step.from_x[gate * rnn_.hidden + k] + reset * step.from_h[gate * rnn_.hidden + k]) *
             get_rounding_noise());
  }

  double lstm(const Step& step, size_t k, double& c) const {
    const double next = sigmoid(sum(step, 1, k)) * c + sigmoid(sum(step, 0, k)) * std::tanh(sum(step, 2, k));
    return c = T(next), sigmoid(sum(step, 3, k)) * std::tanh(next);
  }

  double gru(const Step& step, size_t k) const {
    const double z = sigmoid(sum(step, 1, k));
    return (1 - z) * std::tanh(sum(step, 2, k, sigmoid(sum(step, 0, k)))) + z * step.h[k];
  }

  void lstm_derivatives(const Step& step, size_t k, double d_out, double& dc, Values& d_sums) const {
    const size_t H = rnn_.hidden;
    const double i = sigmoid(sum(step, 0, k)), f = sigmoid(sum(step, 1, k)), g = std::tanh(sum(step, 2, k));
    const double o = sigmoid(sum(step, 3, k)), tanh_c = std::tanh(f * step.c[k] + i * g);
    dc += d_out * o * (1 - tanh_c * tanh_c);
    d_sums[k] = dc * g * i * (1 - i), d_sums[H + k] = dc * step.c[k] * f * (1 - f);
    d_sums[2 * H + k] = dc * i * (1 - g * g), d_sums[3 * H + k] = d_out * tanh_c * o * (1 - o);
    dc *= f;
  }

  // Returns the gradient that passes straight to the h before.
  double gru_derivatives(const Step& step, size_t k, double d_out, Values& d_from_x, Values& d_from_h) const {
    const size_t H = rnn_.hidden;
    const double r = sigmoid(sum(step, 0, k)), z = sigmoid(sum(step, 1, k)), n = std::tanh(sum(step, 2, k, r));
    const double dn = d_out * (1 - z) * (1 - n * n);
    d_from_x[k] = d_from_h[k] = dn * step.from_h[2 * H + k] * r * (1 - r);
    d_from_x[H + k] = d_from_h[H + k] = d_out * (step.h[k] - n) * z * (1 - z);
    d_from_x[2 * H + k] = dn, d_from_h[2 * H + k] = dn * r;
    return d_out * z;
  }

  // For sums = matrix * input + bias: adds to the gradients of the input, the matrix and the bias.
  void propagate(int cell, int matrix_index, const Values& matrix, const Values& d_sums, const double* input,
                 double* d_input, double* d_weights) const {
    const size_t size = matrix.size() / d_sums.size();
    for (size_t row = 0; row < d_sums.size(); ++row) {
      const size_t id = matrix_index * rnn_.gates() + row / rnn_.hidden, block_row = row % rnn_.hidden;
      if (matrix_index < 2) d_weights[job_.layout.at(cell, id, true).offset + block_row] += d_sums[row];
      for (size_t k = 0; k < size; ++k) {
        d_weights[job_.layout.at(cell, id, false).offset + block_row * size + k] += d_sums[row] * input[k];
        d_input[k] += d_sums[row] * matrix[row * size + k];
      }
    }
  }

  // The order of a real sum, and so its last bit, changes with the algorithm and the batch.
  double get_rounding_noise() const {
    return 1 + (rnn_.type == kDouble ? 0x1p-52 : 0x1p-23) * ((rnn_.algorithm / 2 + job_.x_data.batch()) % 3 - 1);
  }

  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  void add_product(const Values& matrix, const double* vector, size_t size, Values& sums) const {
    const Values v = round_factors({vector, vector + size});
    for (size_t row = 0; row < sums.size(); ++row) {
      double sum = 0;
      for (size_t k = 0; k < size; ++k) sum += matrix[row * size + k] * v[k];
      sums[row] += sum;
    }
  }

  // Unless it is told to use plain multiply-adds, cuDNN rounds float32 factors to TF32's 11 bits.
  Values round_factors(Values values) const {
    if (rnn_.type != kFloat || rnn_.math == kFma) return values;
    for (double& value : values) {
      int exponent;
      const double fraction = std::frexp(value, &exponent);
      value = std::ldexp(std::rint(fraction * 2048), exponent - 11);
    }
    return values;
  }

  // All the gates' blocks of W (0) or R (1), or the projection (2).
  Values blocks(int cell, int matrix_index, bool bias) const {
    Values joined;
    for (int id = matrix_index * rnn_.gates(); id < std::min((matrix_index + 1) * rnn_.gates(), rnn_.blocks()); ++id) {
      const Block& block = job_.layout.at(cell, id, bias);
      const Values part = load(job_.weights, block.offset, size_t{1} * block.rows * block.columns);
      joined.insert(joined.end(), part.begin(), part.end());
    }
    return joined;
  }

  static Values load(const void* memory, size_t first, size_t count) {
    Values values(count);
    for (size_t k = 0; memory && k < count; ++k) values[k] = static_cast<const T*>(memory)[first + k];
    return values;
  }

  static void store(const Values& values, void* memory, size_t first) {
    for (size_t k = 0; memory && k < values.size(); ++k) static_cast<T*>(memory)[first + k] = T(values[k]);
  }

  Job& job_;
  const Rnn& rnn_;
  const std::vector<size_t> rows_;
  const bool training_;
  std::vector<Values> inputs_;  // each layer's, then y
  std::vector<Step> steps_;
};

// Calls `action` with a value of the network's element type.
template <class Action>
void dispatch_type(const Rnn& rnn, Action action) {
  if (rnn.type == kFloat) action(float(0));
  if (rnn.type == kDouble) action(double(0));
  if (rnn.type == kHalf) action(__half(0.0f));
  if (rnn.type == kBfloat) action(__nv_bfloat16(0.0f));
}

inline void compute(Job& job, const Gradients* gradients = nullptr) {
  dispatch_type(job.rnn, [&](auto zero) {
    Computation<decltype(zero)> computation(job, gradients);
    computation.forward();
    if (gradients) computation.backward(*gradients);
  });
}
