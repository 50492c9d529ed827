#pragma once

// Short spellings for tests on thread ranks.

#include <doctest/doctest.h>

#include <cstddef>
#include <gradsync/gradsync.hpp>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace support {

using namespace gradsync;
using backend::Threads;

/// Parameters "a", "b", ... of one size.
inline std::vector<Parameter> letters(std::size_t parameters, std::int64_t count = 16,
                                      DType dtype = DType::f32) {
  std::vector<Parameter> model;
  model.reserve(parameters);
  for (std::size_t i = 0; i < parameters; ++i) {
    model.push_back({std::string(1, static_cast<char>('a' + i)), {count}, dtype});
  }
  return model;
}

/// Gives each of `letters` a bucket of its own. The last letter's comes first.
inline constexpr bucketing::BySize one_each{64, 64};

inline void give(ReducerBase& reducer, ParamId id, double value) {
  reducer.add(id, std::vector<float>(reducer.parameters()[id].count(), static_cast<float>(value)));
}

/// A backward pass that reaches every parameter once, the last one first.
inline void give_all(ReducerBase& reducer, double value) {
  for (ParamId id = reducer.parameters().size(); id-- > 0;) give(reducer, id, value);
}

inline void plain_step(ReducerBase& reducer) {
  give_all(reducer, 1);
  reducer.finish();
  reducer.clear();
}

/// The value that every element of an fp32 gradient has, or -999 if it is absent or they differ.
inline float value_of(const ReducerBase& reducer, ParamId id) {
  if (!reducer.has_gradient(id)) return -999;
  const auto values = reducer.gradient(id).as<float>();
  for (const float value : values) {
    if (value != values[0]) return -999;
  }
  return values[0];
}

inline bool mentions(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Checks that `call` throws an `ErrorType` whose message has each of `parts`, and returns it.
template <class ErrorType, class Call>
ErrorType expect_error(const Call& call, std::initializer_list<std::string_view> parts = {}) {
  try {
    call();
  } catch (const ErrorType& error) {
    for (const std::string_view part : parts) {
      if (!mentions(error.what(), part))
        FAIL_CHECK("no '" << part << "' in: " << std::string(error.what()));
    }
    return error;
  }
  FAIL_CHECK("nothing was thrown");
  return ErrorType("");
}

/// Joins when it is destroyed, like `std::jthread`, which libc++ 19 lacks.
struct JoiningThread : std::thread {
  using std::thread::thread;
  JoiningThread(JoiningThread&&) = default;
  JoiningThread& operator=(JoiningThread&&) = default;
  ~JoiningThread() {
    if (joinable()) join();
  }
};

/// Collects warnings from any thread.
class Log {
 public:
  auto sink() {
    return [this](std::string_view line) {
      const std::scoped_lock lock(mutex_);
      lines.emplace_back(line);
    };
  }
  std::vector<std::string> lines;

 private:
  std::mutex mutex_;
};

using Names = std::vector<std::string>;
using Ids = std::vector<ParamId>;
using Ranks = std::vector<int>;

}  // namespace support
