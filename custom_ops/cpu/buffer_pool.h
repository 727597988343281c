// Memory for large outputs and scratch on the CPU, which is used again once it has been released.
//
// The frameworks' allocators hand such blocks back to the system, and faulting in fresh pages on
// every call takes longer than the ops that fill them.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "cpu/memory.h"

namespace moe::cpu {

// Nobody waits for its lock, since a forked child may inherit that locked. It has no destructor,
// since a tensor may outlive this library's statics.
class BufferPool {
 public:
  // The size from which glibc's malloc may map a block, or trim it off its heap.
  static constexpr size_t kLeastBytes = 128 << 10;

  // Throws std::bad_alloc. Any thread may release the buffer.
  static std::shared_ptr<void> take(size_t bytes) {
    static BufferPool pool;
    const Buffer buffer = pool.acquire(round_up(bytes, page_for(bytes)));
    return {buffer.data, [buffer](void*) { pool.release(buffer); }};
  }

 private:
  static constexpr int kMaxIdleBuffers = 16;
  static constexpr size_t kMaxIdleBytes = size_t{2} << 30;

  struct Buffer {
    void* data;
    size_t bytes;
  };

  static size_t page_for(size_t bytes) { return bytes < kHugePage ? 4 << 10 : kHugePage; }

  Buffer acquire(size_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    for (int i = lock ? idle_count_ : 0; i-- > 0;) {
      if (idle_[i].bytes >= bytes && idle_[i].bytes <= bytes + bytes / 2) return remove_idle(i);
    }
    void* data = std::aligned_alloc(page_for(bytes), bytes);
    while (!data && lock && idle_count_ > 0) {
      std::free(remove_idle(0).data);
      data = std::aligned_alloc(page_for(bytes), bytes);
    }
    if (!data) throw std::bad_alloc();
    prefer_huge_pages(data, bytes);
    return {data, bytes};
  }

  void release(Buffer buffer) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || buffer.bytes > kMaxIdleBytes) return std::free(buffer.data);
    while (idle_count_ == kMaxIdleBuffers || idle_bytes_ + buffer.bytes > kMaxIdleBytes) {
      std::free(remove_idle(0).data);
    }
    // The pages stay mapped, but the system may take them if it runs short.
    if (buffer.bytes >= kHugePage) madvise(buffer.data, buffer.bytes, MADV_FREE);
    idle_[idle_count_++] = buffer;
    idle_bytes_ += buffer.bytes;
  }

  Buffer remove_idle(int index) {
    const Buffer buffer = idle_[index];
    std::copy(idle_ + index + 1, idle_ + idle_count_--, idle_ + index);
    idle_bytes_ -= buffer.bytes;
    return buffer;
  }

  std::mutex mutex_;
  Buffer idle_[kMaxIdleBuffers] = {};  // the oldest first
  int idle_count_ = 0;
  size_t idle_bytes_ = 0;
};

}  // namespace moe::cpu
