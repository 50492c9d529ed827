#pragma once

namespace gradsync::detail::autograd {

/// Why the buckets of a step did not leave during backward.
namespace no_overlap {
inline constexpr const char* unwanted = "a rank has passed overlap=False";
inline constexpr const char* learning =
    "the ranks are still learning where its buckets fit among those of an older wrapper";
inline constexpr const char* other_wrappers =
    "its backward pass has an older wrapper too, and not all ranks have the same wrappers in it";
inline constexpr const char* other_ranks =
    "its backward pass has an older wrapper too, which lacks some of its ranks. Make the wrapper "
    "with the most ranks first";
inline constexpr const char* nested =
    "its backward pass has another wrapper too, and one of them is hidden in a nested pass, such "
    "as a reentrant checkpoint's";
inline constexpr const char* no_pass =
    "a rank has taken part in a step with no backward pass, while the others ran collectives in "
    "theirs";
inline constexpr const char* fewer_collectives =
    "most recent backward passes ran more collectives before these gradients than this one did";
inline constexpr const char* uneven =
    "the ranks run different numbers of collectives on smaller groups before these gradients";
}  // namespace no_overlap

}  // namespace gradsync::detail::autograd
