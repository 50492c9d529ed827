#pragma once

// A generation's reducer and backends number their ranks from 0. Users know them by their original
// numbers, so errors and warnings are translated on their way out.

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <exception>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "gradsync/core/watch.hpp"

namespace gradsync::detail::elastic {

class Numbering {
 public:
  /// The original number at each position.
  explicit Numbering(std::vector<int> ranks) : ranks_(std::move(ranks)) {}

  [[nodiscard]] std::vector<int> ranks(std::vector<int> positions) const {
    for (int& one : positions) {
      if (one >= 0 && std::cmp_less(one, ranks_.size()))
        one = ranks_[static_cast<std::size_t>(one)];
    }
    return positions;
  }

  /// Translates each "rank 2" and "ranks 1, 3" that is not within a quoted name.
  [[nodiscard]] std::string text(std::string_view rest) const {
    std::string done;
    while (!rest.empty()) {
      const bool begins_word = done.empty() || !is_alphanumeric(done.back());
      if (begins_word && rest.front() == '\'') {
        done += take(rest, quoted_length(rest));
      } else if (begins_word && translate("ranks ", rest, done)) {
        while (translate(", ", rest, done)) {
        }
      } else if (!begins_word ||
                 !(translate("rank ", rest, done) || translate("Rank ", rest, done))) {
        done += take(rest, 1);
      }
    }
    return done;
  }

  /// An error of the same type. One that no reducer or backend of ours throws stays as it is.
  [[nodiscard]] std::exception_ptr error(const std::exception_ptr& failure) const {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& thrown) {
      return again<UsageError, PlanError, MismatchError, UnusedParameterError, DriftError,
                   ResourceError, TimeoutError, PeerError, BackendError, AbortedError>(thrown);
    } catch (...) {
      return failure;
    }
  }

  /// The same options, with a log that translates.
  [[nodiscard]] WaitOptions logging(WaitOptions options) const {
    options.log = [self = *this, log = options.log](std::string_view message) {
      Watch({.log = log}).warn(self.text(message));
    };
    return options;
  }

 private:
  static bool is_alphanumeric(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0; }

  static std::string_view take(std::string_view& rest, std::size_t count) {
    const std::string_view front = rest.substr(0, count);
    rest.remove_prefix(front.size());
    return front;
  }

  /// Up to the first quote that is no apostrophe within a word.
  static std::size_t quoted_length(std::string_view rest) {
    for (std::size_t end = 2; end < rest.size(); ++end) {
      if (rest[end - 1] == '\'' && !is_alphanumeric(rest[end])) return end;
    }
    return rest.size();
  }

  /// If `rest` begins with `words` and a position, moves both to `done`.
  bool translate(std::string_view words, std::string_view& rest, std::string& done) const {
    if (!rest.starts_with(words)) return false;
    const std::size_t end =
        std::min(rest.find_first_not_of("0123456789", words.size()), rest.size());
    const std::size_t digits = end - words.size();
    if (digits == 0 || digits > 9) return false;
    done += take(rest, words.size());
    done += std::to_string(ranks({std::stoi(std::string(take(rest, digits)))}).front());
    return true;
  }

  /// While `thrown` is being handled.
  template <class Type, class... Others>
  [[nodiscard]] std::exception_ptr again(const Error& thrown) const {
    if (typeid(thrown) == typeid(Type)) {
      return std::make_exception_ptr(
          Type(text(thrown.what()), {thrown.step(), ranks(thrown.ranks()), thrown.parameters()}));
    }
    if constexpr (sizeof...(Others) > 0) return again<Others...>(thrown);
    return std::current_exception();
  }

  std::vector<int> ranks_;
};

}  // namespace gradsync::detail::elastic
