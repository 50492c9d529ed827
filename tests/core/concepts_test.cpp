#include <concepts>
#include <gradsync/gradsync.hpp>
#include <utility>

namespace concepts_test {

using namespace gradsync;

// Whether this can be moved depends on whether it converts to `Erased`, and so on whether it is a
// policy. A concept that asked about moving first would depend on itself.
template <class Erased>
struct Holder {
  explicit Holder(Erased erased) : held(std::move(erased)) {}
  Erased held;
};

template <class... Erased>
constexpr bool can_be_held = (std::move_constructible<Holder<Erased>> && ...);

static_assert(can_be_held<backend::Any, bucketing::Any, precision::Any, wire::Any, unused::Any>);

// Like a block of an Eigen matrix: its elements need not follow each other.
struct Strided {
  [[nodiscard]] float* data() const;
  [[nodiscard]] std::size_t size() const;
};

static_assert(!std::convertible_to<Strided, ConstView>);
static_assert(std::convertible_to<std::span<float>, ConstView>);

}  // namespace concepts_test
