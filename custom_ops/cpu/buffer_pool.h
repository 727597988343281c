// Memory for large outputs and scratch on the CPU, which is used again once it has been released.
//
// The frameworks' allocators hand such blocks back to the system, and faulting in fresh pages on
// every call takes longer than the ops that fill them.
#pragma once

#include <cstddef>
#include <memory>

namespace moe::cpu {

// malloc already keeps most blocks that are smaller.
inline constexpr size_t kLeastPooledBytes = 2 << 20;

// Throws std::bad_alloc. Any thread may release the buffer.
std::shared_ptr<void> pooled_buffer(size_t bytes);

}  // namespace moe::cpu
