#pragma once

// What has gone through operator new, in a program that links support/heap.cpp.

#include <cstddef>

namespace support {

std::size_t heap_allocations();
std::size_t heap_bytes_in_use();

}  // namespace support
