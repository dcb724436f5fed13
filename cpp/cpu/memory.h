// Aligned buffers, and the layout of several arrays in one buffer.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "processor.h"

namespace pylstm {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index n, Index alignment) { return ceil_div(n, alignment) * alignment; }

// Uninitialized bytes. A buffer comparable in size to L2 requests huge pages, which map evenly to the cache sets.
class Buffer {
 public:
  static constexpr Index kHugePageBytes = 2 << 20, kHugePageThreshold = 256 << 10;

  Buffer() = default;
  explicit Buffer(Index bytes) : size_(bytes) {
    const Index alignment = bytes >= kHugePageThreshold ? kHugePageBytes : kFalseSharingBytes,
                padded_bytes = round_up(bytes + !bytes, alignment);
    data_.reset(static_cast<char*>(std::aligned_alloc(alignment, padded_bytes)));
    if (!data_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (alignment == kHugePageBytes) madvise(data_.get(), padded_bytes, MADV_HUGEPAGE);
#endif
  }
  char* data() const { return data_.get(); }
  Index size() const { return size_; }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data_;
  Index size_ = 0;
};

// A buffer that each calling thread reuses in its next call, unless it exceeds kMaxCachedBytes.
class CachedBuffer {
 public:
  char* reserve(Index bytes) {
    if (buffer_.size() < bytes) buffer_ = Buffer(), buffer_ = Buffer(bytes + std::min(bytes, kMaxCachedBytes) / 4);
    return buffer_.data();
  }
  void trim() {
    if (buffer_.size() > kMaxCachedBytes) buffer_ = Buffer();
  }

 private:
  static constexpr Index kMaxCachedBytes = 16 << 20;
  Buffer buffer_;
};

// Assigns offsets to arrays so that no two share a cache line.
struct Layout {
  Index size = 0;
  Index allocate(Index bytes) {
    const Index offset = size;
    size += round_up(bytes, kFalseSharingBytes);
    return offset;
  }
};

}  // namespace pylstm
