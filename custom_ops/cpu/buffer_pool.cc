#include "cpu/buffer_pool.h"

#include <cstdlib>
#include <mutex>

#include "cpu/memory.h"

namespace moe::cpu {
namespace {

constexpr int kMaxIdleBuffers = 8;
constexpr size_t kMaxIdleBytes = size_t{2} << 30;

struct Buffer {
  void* data;
  size_t bytes;
};

// Nobody waits for the lock, since a forked child may inherit it locked. Nothing here has a
// destructor, since a tensor may outlive this library's statics.
std::mutex mutex;
Buffer idle[kMaxIdleBuffers];  // the oldest first
int idle_count = 0;
size_t idle_bytes = 0;

Buffer remove_idle(int index) {
  const Buffer buffer = idle[index];
  std::copy(idle + index + 1, idle + idle_count--, idle + index);
  idle_bytes -= buffer.bytes;
  return buffer;
}

Buffer acquire(size_t bytes) {
  const std::unique_lock lock(mutex, std::try_to_lock);
  for (int i = lock ? idle_count : 0; i-- > 0;) {
    if (idle[i].bytes >= bytes && idle[i].bytes <= bytes + bytes / 2) return remove_idle(i);
  }
  void* data = std::aligned_alloc(kHugePage, bytes);
  while (!data && lock && idle_count > 0) {
    std::free(remove_idle(0).data);
    data = std::aligned_alloc(kHugePage, bytes);
  }
  if (!data) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return {data, bytes};
}

void release(Buffer buffer) {
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock || buffer.bytes > kMaxIdleBytes) return std::free(buffer.data);
  while (idle_count == kMaxIdleBuffers || idle_bytes + buffer.bytes > kMaxIdleBytes) {
    std::free(remove_idle(0).data);
  }
  // The pages stay mapped, but the system may take them if it runs short.
  madvise(buffer.data, buffer.bytes, MADV_FREE);
  idle[idle_count++] = buffer;
  idle_bytes += buffer.bytes;
}

}  // namespace

std::shared_ptr<void> pooled_buffer(size_t bytes) {
  const Buffer buffer = acquire(round_up(bytes, kHugePage));
  return {buffer.data, [buffer](void*) { release(buffer); }};
}

}  // namespace moe::cpu
