// What the cuDNN double holds: its descriptors, and the layout of its weights. It shares no header with the product.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

enum { kStandard, kStatic, kSmallH = 3 };
enum { kFloat = 0, kDouble = 1, kHalf = 2, kBfloat = 9 };
enum { kTimeMajor, kPacked };
enum { kFma = 3 };
enum { kLstm = 2, kGru = 3 };
enum { kInference, kTraining };
enum { kAdd, kSet };

inline size_t get_item_size(int type) { return type == kDouble ? 8 : type == kFloat ? 4 : 2; }

struct Handle {
  int device;
  uintptr_t stream;
  int user_count;
};

struct Dropout {
  bool is_set;
};

struct Tensor {
  int type;
  std::vector<int> shape, strides;
};

struct Data {
  int type, layout, steps, width;
  std::vector<int> lengths;

  int batch() const { return lengths.size(); }
  bool is_ragged() const { return *std::min_element(lengths.begin(), lengths.end()) < steps; }

  // The first row of each step, then the count of rows. Sequence b's row is b rows after it.
  std::vector<size_t> get_step_rows() const {
    std::vector<size_t> rows(steps + 1);
    for (int t = 0, running = batch(); t < steps; ++t) {
      while (layout == kPacked && lengths[running - 1] <= t) --running;
      rows[t + 1] = rows[t] + running;
    }
    return rows;
  }
  size_t bytes() const { return get_step_rows().back() * width * get_item_size(type); }
};

struct Block {
  size_t offset;  // in elements
  int rows, columns;
};

struct Rnn {
  int algorithm, cell, bias, direction, input_mode, type, arithmetic, math, input, hidden, output, layers;
  Dropout* dropout;
  uint32_t flags;
  int user_count;

  int directions() const { return direction + 1; }
  int cells() const { return layers * directions(); }
  int gates() const { return cell == kLstm ? 4 : 3; }
  int blocks() const { return 2 * gates() + (output != hidden); }
};

// Blocks lie in a shuffled order with gaps between them, so the product must query each offset.
class WeightLayout {
 public:
  WeightLayout(const Rnn& rnn, int seed) : blocks_(rnn.cells() * 18) {
    std::vector<Block*> order;
    for (int cell = 0; cell < rnn.cells(); ++cell) {
      const int input = cell < rnn.directions() ? rnn.input : rnn.directions() * rnn.output;
      for (int id = 0; id < 2 * rnn.gates(); ++id) {
        order.push_back(&(at(cell, id, false) = {0, rnn.hidden, id < rnn.gates() ? input : rnn.output}));
        order.push_back(&(at(cell, id, true) = {0, rnn.hidden, 1}));
      }
      if (rnn.output != rnn.hidden) order.push_back(&(at(cell, 8, false) = {0, rnn.output, rnn.hidden}));
    }
    std::mt19937 random(seed);
    std::shuffle(order.begin(), order.end(), random);
    for (Block* block : order) {
      const size_t gap = 1 + random() % 7;
      gaps.push_back({elements, 1, static_cast<int>(gap)});
      block->offset = elements + gap;
      elements = block->offset + size_t{1} * block->rows * block->columns;
    }
  }
  Block& at(int cell, int id, bool bias) { return blocks_[(cell * 9 + id) * 2 + bias]; }

  size_t elements = 0;
  std::vector<Block> gaps;

 private:
  std::vector<Block> blocks_;
};
