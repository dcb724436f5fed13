// The cuDNN double's reserve space. It holds no addresses, so a copy of it is as good as the original.
#pragma once

#include <cstring>
#include <string_view>

#include "cudnn_model.h"

inline size_t hash_bytes(const void* memory, size_t bytes) {
  return memory ? std::hash<std::string_view>()({static_cast<const char*>(memory), bytes}) : 0;
}

// This header is followed by the weights' gradient, in double, and by a copy of x.
struct alignas(16) Reserve {
  enum Stage : uint64_t { kAfterForward = 0xF04A4D, kAfterBackwardData = 0xBACC4A4D } stage;
  size_t lengths, y, hx, cx, weights;  // fingerprints of what the forward call saw

  static size_t bytes(const WeightLayout& layout, const Data& x) {
    return sizeof(Reserve) + layout.elements * sizeof(double) + x.bytes();
  }
  static size_t hash_batch(const Data& x) { return hash_bytes(x.lengths.data(), x.batch() * sizeof(int)) + x.layout; }

  double* d_weights() { return reinterpret_cast<double*>(this + 1); }
  void* x(const WeightLayout& layout) { return d_weights() + layout.elements; }
};
