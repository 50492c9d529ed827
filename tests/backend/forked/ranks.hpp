#pragma once

// Tests whose ranks are forked by run_processes. doctest's counts would stay in the child, so a
// rank checks with `expect`, whose exception run_processes passes on.

#include <doctest/doctest.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <source_location>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "gradsync/backend/processes.hpp"
#include "support/property.hpp"

namespace forked {

using namespace gradsync;
using backend::Processes;
using detail::cat;
using support::AnyReducer;

inline void expect(bool holds, const std::string& detail = "",
                   std::source_location where = std::source_location::current()) {
  if (!holds) throw std::logic_error(cat(where.file_name(), ":", where.line(), " ", detail));
}

/// The error that `call` throws, which must be of this type and have `words` in its text.
template <class ErrorType>
ErrorType thrown(const std::string& words, const std::function<void()>& call,
                 std::source_location where = std::source_location::current()) {
  try {
    call();
  } catch (const ErrorType& error) {
    expect(std::string(error.what()).find(words) != std::string::npos, error.what(), where);
    return error;
  } catch (const std::exception& error) {
    expect(false, cat("another type was thrown: ", error.what()), where);
  }
  expect(false, "nothing was thrown", where);
  return ErrorType("");
}

/// A number that a test shares with its ranks.
class SharedNumber {
 public:
  SharedNumber() = default;
  SharedNumber(const SharedNumber&) = delete;
  SharedNumber& operator=(const SharedNumber&) = delete;
  ~SharedNumber() { munmap(value_, sizeof(*value_)); }

  std::atomic<std::uint64_t>& operator*() const { return *value_; }

  void await(std::uint64_t least) const {
    while (*value_ < least) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }

 private:
  std::atomic<std::uint64_t>* value_ = static_cast<std::atomic<std::uint64_t>*>(
      mmap(nullptr, sizeof(*value_), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

struct TemporaryFolder {
  TemporaryFolder() { expect(mkdtemp(path.data()) != nullptr); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "gradsync test.XXXXXX";
};

inline AnyReducer small_reducer(backend::Any end, Seconds deadline = Seconds(60)) {
  return {std::vector<Parameter>{{"first", {100'000}}, {"second", {100'000}}}, std::move(end),
          Options{.wait = {.deadline = deadline, .log = [](std::string_view) {}}},
          bucketing::BySize{400'000, 400'000}};
}

/// A step in which each rank hands over its number.
inline void step(ReducerBase& reducer) {
  const std::vector<float> gradient(100'000, float(reducer.rank()));
  reducer.clear();
  for (const ParamId id : {1, 0}) reducer.add(id, gradient);
  reducer.finish();
  for (const ParamId id : {1, 0}) {
    for (const float mean : reducer.gradient(id).as<float>()) {
      if (!(std::abs(mean - (float(reducer.size() - 1) / 2)) < 1e-5F)) expect(false, cat(mean));
    }
  }
}

}  // namespace forked
