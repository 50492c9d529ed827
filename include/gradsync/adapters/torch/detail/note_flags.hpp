#pragma once

#include <cstddef>
#include <cstdint>

namespace gradsync::detail::autograd {

/// The adapter's flags in the step record. The lowest 16 bits are those of `LaunchOrder`.
namespace flag {
inline constexpr std::uint32_t has_default_buffers = 1U << 16U;
inline constexpr std::uint32_t check_is_off = 1U << 17U;
inline constexpr std::uint32_t has_sample = 1U << 18U;
inline constexpr std::uint32_t sample_not_ready = 1U << 19U;
inline constexpr std::uint32_t sampled_in_pass = 1U << 20U;
inline constexpr std::uint32_t updated_locally = 1U << 21U;
inline constexpr std::uint32_t did_not_update_locally = 1U << 22U;
inline constexpr std::uint32_t begun_by_optimizer = 1U << 23U;
inline constexpr std::uint32_t not_begun_by_optimizer = 1U << 24U;
inline constexpr std::uint32_t gradients_edited = 1U << 25U;
}  // namespace flag

/// Positions in `AdapterNote::values`.
namespace note_value {
inline constexpr std::size_t parameters = 0;
inline constexpr std::size_t gradients = 1;
}  // namespace note_value

}  // namespace gradsync::detail::autograd
