#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <new>
#include <string>
#include <string_view>
#include <type_traits>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// How a rank's function ended, in memory that its parent reads. All zeros means that it has not.
/// What does not fit is cut off.
class RankResult {
 public:
  enum class State : std::uint32_t { unknown, returned, threw };

  [[nodiscard]] State state() const noexcept { return state_.load(); }
  void set_returned() noexcept { state_.store(State::returned); }

  /// Stores the exception that is being handled.
  void set_thrown() noexcept {
    try {
      throw;
    } catch (const Error& error) {
      store(error);
    } catch (const std::bad_alloc&) {
      type_ = Types::index_of<ResourceError>();
      append("the host is out of memory.");
    } catch (const std::exception& error) {
      append(error.what());
    } catch (...) {
      append("an exception was thrown that is no std::exception.");
    }
    state_.store(State::threw);
  }

  /// Whether the rank only failed because another one had.
  [[nodiscard]] bool blames_peer() const noexcept { return type_ == Types::index_of<PeerError>(); }

  /// An error of gradsync's comes back as it was. Any other becomes a `PeerError` for `rank`.
  [[nodiscard]] std::exception_ptr error(int rank) const {
    std::string_view rest(text_.data(), length_);
    const auto next = [&] {
      std::string text(rest.substr(0, rest.find('\0')));
      rest.remove_prefix(std::min(text.size() + 1, rest.size()));
      return text;
    };
    const std::string message = next();
    if (type_ == 0) {
      return std::make_exception_ptr(
          PeerError(cat("rank ", rank, " failed: ", message), {.ranks = {rank}}));
    }
    ErrorContext context{.ranks = {ranks_.begin(), ranks_.begin() + rank_count_}};
    if (has_step_) context.step = step_;
    while (!rest.empty()) context.parameters.push_back(next());
    return Types::make(type_, message, context);
  }

 private:
  /// Numbers the types from 1. Their base comes last.
  template <class... Each>
  struct TypeList {
    template <class One>
    static constexpr std::uint32_t index_of() noexcept {
      std::uint32_t index = 0;
      (void)((++index, std::is_same_v<One, Each>) || ...);
      return index;
    }
    static std::uint32_t index_of(const Error* error) noexcept {
      std::uint32_t index = 0;
      (void)((++index, dynamic_cast<const Each*>(error) != nullptr) || ...);
      return index;
    }
    static std::exception_ptr make(std::uint32_t index, const std::string& message,
                                   const ErrorContext& context) {
      std::exception_ptr made;
      ((made = index == index_of<Each>() ? std::make_exception_ptr(Each(message, context)) : made),
       ...);
      return made;
    }
  };
  using Types = TypeList<UsageError, PlanError, MismatchError, UnusedParameterError, DriftError,
                         ResourceError, TimeoutError, PeerError, BackendError, AbortedError, Error>;

  void store(const Error& error) noexcept {
    type_ = Types::index_of(&error);
    has_step_ = error.step().has_value();
    step_ = error.step().value_or(0);
    rank_count_ = static_cast<std::uint32_t>(std::min(error.ranks().size(), ranks_.size()));
    std::copy_n(error.ranks().begin(), rank_count_, ranks_.begin());
    append(error.what());
    for (const std::string& name : error.parameters()) {
      if (name.size() >= text_.size() - length_) break;
      append(name.c_str());
    }
  }

  void append(std::string_view text) noexcept {
    length_ += text.copy(&text_[length_], text_.size() - length_ - 1) + 1;
  }

  std::atomic<State> state_;
  std::uint32_t type_;  ///< In `Types`, or 0 for any other exception.
  bool has_step_;
  std::uint32_t rank_count_;
  std::uint64_t step_;
  std::size_t length_;
  std::array<int, 1024> ranks_;
  std::array<char, std::size_t{28} << 10U> text_;  ///< The message, then names. Each ends with a 0.
};

}  // namespace gradsync::detail
