// The scratch memory of a training pass, which holds packed weights and gradient sums.
#pragma once

#include <utility>

#include "../memory.h"

namespace pylstm {

// Borrows the calling thread's cached buffer. Every training step reuses it, and page faults would cost as much as the
// packing, so its size limit is higher than that of CachedBuffer.
class TrainingMemory {
 public:
  // The buffer is moved out of the cache, since Python code that runs during a pass could start another pass.
  explicit TrainingMemory(Index bytes) : buffer_(std::move(cached_buffer_)) {
    if (!buffer_.data() || buffer_.size() < bytes) buffer_ = Buffer(), buffer_ = Buffer(bytes + bytes / 8);
  }
  ~TrainingMemory() {
    if (buffer_.size() <= kMaxCachedBytes) cached_buffer_ = std::move(buffer_);
  }
  char* data() const { return buffer_.data(); }

 private:
  static constexpr Index kMaxCachedBytes = 64 << 20;
  static inline thread_local Buffer cached_buffer_;
  Buffer buffer_;
};

}  // namespace pylstm
