#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "gradsync/backend/any.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail::bench {

/// Where a row's gradients live, and the plain all-reduce that it is set against.
class Platform {
 public:
  Platform() = default;
  Platform(const Platform&) = delete;
  Platform& operator=(const Platform&) = delete;
  virtual ~Platform() = default;

  [[nodiscard]] virtual std::string_view baseline_name() const = 0;
  [[nodiscard]] virtual bool sums_16_bits() const { return true; }
  virtual Device& device() { return host_device(); }
  /// Collective: memory on which `all_reduce` is fastest.
  virtual Buffer allocate(std::size_t bytes) { return device().allocate(bytes); }
  /// Sums in place, on the default stream.
  virtual void all_reduce(View view) = 0;
  virtual void synchronize() {}
};

/// The ranks of a benchmark, and the small collectives that it needs outside what it times.
class Group {
 public:
  Group() = default;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  virtual ~Group() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Among the ranks of this host.
  [[nodiscard]] virtual int local_rank() const { return rank(); }
  [[nodiscard]] virtual int local_size() const { return size(); }

  /// Returns at the same moment on every rank, as nearly as it can.
  virtual void line_up() = 0;
  /// Each value becomes its largest over the ranks. None may be NaN.
  virtual void take_largest(std::span<double> values) = 0;
  virtual void broadcast(View view, int root) = 0;

  /// The group's own backend for another reducer, and its platform.
  virtual backend::Any connect() = 0;
  virtual std::shared_ptr<Platform> platform() = 0;
};

/// Errors that every rank throws at the same point, so that the job can end in order.
struct Refusal : UsageError {
  using UsageError::UsageError;
};
struct WrongResult : Error {
  using Error::Error;
};

inline std::string text_of_rank(Group& group, int root, std::string text) {
  auto length = static_cast<std::int64_t>(text.size());
  group.broadcast({&length, 1}, root);
  text.resize(static_cast<std::size_t>(length));
  if (length > 0) group.broadcast({text.data(), text.size(), DType::u8}, root);
  return text;
}

/// The complaint of the lowest rank that has one, on every rank. Empty means none.
inline std::string first_complaint(Group& group, const std::string& mine) {
  double from_the_end = mine.empty() ? 0 : group.size() - group.rank();
  group.take_largest({&from_the_end, 1});
  if (from_the_end == 0) return {};
  return text_of_rank(group, group.size() - static_cast<int>(from_the_end), mine);
}

inline void refuse_if_any(Group& group, const std::string& mine) {
  const std::string complaint = first_complaint(group, mine);
  if (!complaint.empty()) throw Refusal(complaint);
}

/// Runs `work`. If it refuses its input on any rank, every rank throws that as a `Refusal`.
template <class Work>
void all_or_none(Group& group, Work work) {
  std::string complaint;
  try {
    work();
  } catch (const UsageError& error) {
    complaint = error.what();
  } catch (const ResourceError& error) {
    complaint = error.what();
  } catch (const PlanError& error) {
    complaint = error.what();
  }
  refuse_if_any(group, complaint);
}

}  // namespace gradsync::detail::bench
