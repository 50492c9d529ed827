#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// Which rank is gone, and why. A rank that fails because of it passes this on, so that all ranks
/// name the first.
struct Departure {
  /// With Gloo's words for it, which scripts written for DDP look for.
  static constexpr const char* process_ended =
      "its process has ended (Connection closed by peer). Look at that side's log";
  static constexpr const char* destroyed =
      "its reducer was destroyed. Every rank must finish the same number of steps";

  Departure(int who, std::string why) : rank(who), reason(std::move(why)) {}

  /// Needs an error that names a rank.
  static Departure from(const PeerError& error) {
    const int first = error.ranks().front();
    const std::string opening = Departure(first, "").text();
    std::string_view rest = error.what();
    if (rest.starts_with(opening)) rest.remove_prefix(opening.size());
    return {first, std::string(rest)};
  }

  [[nodiscard]] std::string text() const { return cat("rank ", rank, " left: ", reason); }
  [[nodiscard]] PeerError error() const { return PeerError(text(), {.ranks = {rank}}); }

  int rank;
  std::string reason;
  bool announced = false;  ///< Whether some rank has told the backend of it.
};

/// Aborts in the name of the rank that is gone, or if the backend cannot, in this rank's own.
/// That it does only once, since a second notice could overtake the first and take the blame.
template <class Backend>
void pass_on(Backend& backend, const Departure& departure) noexcept try {
  if constexpr (requires { backend.abort(departure); }) {
    backend.abort(departure);
  } else if (!departure.announced) {
    backend.abort(departure.text());
  }
} catch (...) {
  // With no memory for the text, the peers learn of it at their deadline.
}

}  // namespace gradsync::detail
