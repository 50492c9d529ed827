#include "support/heap.hpp"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace {

// Relaxed, so that counting orders nothing and hides no race from the thread sanitizer.
std::atomic<std::size_t> allocations = 0;
std::atomic<std::size_t> bytes_in_use = 0;

void* take(std::size_t bytes, std::align_val_t alignment) noexcept {
  void* block = nullptr;
  const std::size_t boundary = std::max(static_cast<std::size_t>(alignment), sizeof(void*));
  if (posix_memalign(&block, boundary, std::max<std::size_t>(bytes, 1)) != 0) return nullptr;
  allocations.fetch_add(1, std::memory_order_relaxed);
  bytes_in_use.fetch_add(malloc_usable_size(block), std::memory_order_relaxed);
  return block;
}

void* take_or_throw(std::size_t bytes, std::align_val_t alignment) {
  void* block = take(bytes, alignment);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void give_back(void* block) noexcept {
  if (block != nullptr)
    bytes_in_use.fetch_sub(malloc_usable_size(block), std::memory_order_relaxed);
  std::free(block);
}

constexpr std::align_val_t usual{alignof(std::max_align_t)};

}  // namespace

std::size_t support::heap_allocations() { return allocations; }
std::size_t support::heap_bytes_in_use() { return bytes_in_use; }

using std::align_val_t;
using std::nothrow_t;
using std::size_t;

void* operator new(size_t bytes) { return take_or_throw(bytes, usual); }
void* operator new(size_t bytes, align_val_t at) { return take_or_throw(bytes, at); }
void* operator new(size_t bytes, const nothrow_t&) noexcept { return take(bytes, usual); }
void* operator new(size_t bytes, align_val_t at, const nothrow_t&) noexcept {
  return take(bytes, at);
}
void operator delete(void* block) noexcept { give_back(block); }
void operator delete(void* block, size_t) noexcept { give_back(block); }
void operator delete(void* block, align_val_t) noexcept { give_back(block); }
void operator delete(void* block, size_t, align_val_t) noexcept { give_back(block); }
