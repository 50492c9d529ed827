#pragma once

// Counts the 32-byte sectors that kernels ask for, which shows whether their accesses coalesce.

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <type_traits>
#include <utility>

namespace sim {

/// Counts for the kernels that run while it exists. The n-th accesses of a warp's lanes are taken
/// as one request, so an access that only some lanes make should be their last.
class Sectors {
 public:
  static constexpr std::size_t bytes = 32;
  static inline unsigned lane = 0;

  Sectors() noexcept { active_ = this; }
  Sectors(const Sectors&) = delete;
  Sectors& operator=(const Sectors&) = delete;
  ~Sectors() { active_ = nullptr; }

  /// The different sectors of each request, added up.
  [[nodiscard]] std::size_t count() const noexcept { return count_; }

  /// An access is aligned and has at most 16 bytes, so it lies in one sector.
  [[gnu::always_inline]] static void note(const void* address) {
    if (active_ != nullptr) active_->add(address);
  }

  static void end_warp() noexcept {
    if (active_ == nullptr) return;
    active_->count_ += active_->asked_.size();
    active_->asked_.clear();
    active_->accesses_ = {};
  }

 private:
  void add(const void* address) {
    asked_.emplace(accesses_[lane]++, reinterpret_cast<std::uintptr_t>(address) / bytes);
  }

  static inline Sectors* active_ = nullptr;

  std::size_t count_ = 0;
  std::array<std::size_t, 32> accesses_{};                  ///< By each lane of this warp.
  std::set<std::pair<std::size_t, std::uintptr_t>> asked_;  ///< Request and sector.
};

}  // namespace sim

// Overloads that note an access, and pass it on to the runtime's templates.
template <class T>
T __ldca(const T* address);
template <class T>
void __stwb(T* address, T value);

#define GRADSYNC_SIM_COUNT_SECTORS(T)                                                 \
  [[gnu::always_inline]] inline T __ldca(const T* address) {                          \
    sim::Sectors::note(address);                                                      \
    return __ldca<T>(address);                                                        \
  }                                                                                   \
  [[gnu::always_inline]] inline void __stwb(std::add_pointer_t<T> address, T value) { \
    sim::Sectors::note(address);                                                      \
    __stwb<T>(address, value);                                                        \
  }
GRADSYNC_SIM_COUNT_SECTORS(unsigned char)
GRADSYNC_SIM_COUNT_SECTORS(unsigned short)
GRADSYNC_SIM_COUNT_SECTORS(unsigned)
GRADSYNC_SIM_COUNT_SECTORS(uint2)
GRADSYNC_SIM_COUNT_SECTORS(uint4)
#undef GRADSYNC_SIM_COUNT_SECTORS
