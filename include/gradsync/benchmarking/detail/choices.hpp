#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradsync/backend/mpi.hpp"
#include "gradsync/benchmarking/detail/group.hpp"
#include "gradsync/bucketing/any.hpp"
#include "gradsync/bucketing/by_arrival.hpp"
#include "gradsync/bucketing/sharded.hpp"
#include "gradsync/precision/any.hpp"
#include "gradsync/precision/int8_wire.hpp"
#include "gradsync/precision/narrow_wire.hpp"
#include "gradsync/unused/any.hpp"

namespace gradsync::detail::bench {

/// The values that a flag takes, and those that it has when it is not given.
struct Names {
  std::string flag;
  std::vector<std::string> all{};
  std::vector<std::string> defaults{};

  [[nodiscard]] std::string listed() const {
    return list(all.size(), all.size(), [&](std::size_t i) { return all[i]; });
  }
  /// Throws `UsageError` for an unknown name.
  [[nodiscard]] std::size_t index_of(const std::string& name) const {
    const auto found = std::find(all.begin(), all.end(), name);
    if (found == all.end()) {
      throw UsageError(cat("--", flag, " has no ", quote(name), ". It has ", listed(), "."));
    }
    return static_cast<std::size_t>(found - all.begin());
  }
  void set_first_default(const std::string& name) { defaults.front() = name; }

  void append(const std::string& name, bool by_default) {
    constexpr std::string_view allowed =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    if (name.empty() || name.find_first_not_of(allowed) != std::string::npos) {
      throw UsageError(cat(quote(name), " cannot be a value of --", flag,
                           ". Use letters, digits, '-', '_' and '.'."));
    }
    if (name == "all" || std::count(all.begin(), all.end(), name) > 0) {
      throw UsageError(cat("--", flag, " already has ", quote(name), ". Choose another name."));
    }
    all.push_back(name);
    if (by_default || defaults.empty()) defaults.push_back(name);
  }
};

/// A flag's values, with what each stands for. The first is a default.
template <class Choice>
class Menu : public Names {
 public:
  explicit Menu(const char* name) : Names{name} {}

  void offer(const std::string& name, Choice choice, bool by_default = false) {
    append(name, by_default);
    choices_.push_back(std::move(choice));
  }
  void add(const std::string& name, Choice choice) { offer(name, std::move(choice), true); }
  const Choice& operator[](const std::string& name) const { return choices_[index_of(name)]; }

 private:
  std::vector<Choice> choices_;
};

/// With no `connect` or `platform`, the group's own is used.
struct BackendChoice {
  std::function<backend::Any(int rank, int size)> connect{};
  std::function<std::shared_ptr<Platform>(Group&)> platform{};
};

/// The other backends run on MPI's ranks.
inline bool starts_own_ranks(std::string_view backend) {
  return backend == "threads" || backend == "processes";
}

struct BucketingChoice {
  std::function<bucketing::Any(bucketing::BySize)> make;
  bool takes_size = true;
};

struct PrecisionChoice {
  std::function<precision::Any()> make;
  bool takes_wire = true;
};

struct WireChoice {
  std::function<wire::Any()> make;
  /// The relative size of its roundings. Negative if that is not known.
  double rounding = -1;
};

enum class Way : std::uint8_t { add, slot, place, own };

/// All that the flags can choose from.
struct Choices {
  Menu<BackendChoice> backends{"backend"};
  Menu<DType> dtypes{"dtype"};
  Menu<BucketingChoice> bucketings{"bucketing"};
  Menu<PrecisionChoice> precisions{"precision"};
  Menu<WireChoice> wires{"wire"};
  Menu<std::function<unused::Any()>> unused_policies{"unused"};
  Menu<Way> ways{"way"};

  Choices() {
    using bucketing::BySize;
    backends.offer("shm", {});
    backends.offer("mpi", {.connect = [](int, int) { return backend::Mpi(); }});
    backends.offer("threads", {});
    backends.offer("processes", {});
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
      dtypes.offer(std::string(name_of(dtype)), dtype);
    }
    bucketings.offer("by-size", {[](BySize sizes) { return sizes; }});
    bucketings.offer("by-arrival", {[](BySize sizes) {
                       return bucketing::ByArrival{sizes.cap_bytes, sizes.first_bytes};
                     }});
    bucketings.offer("sharded", {[](BySize sizes) { return bucketing::Sharded<>{sizes}; }});
    precisions.offer("native", {[] { return precision::Native<>(); }});
    precisions.offer("main-grad", {[] { return precision::MainGrad<>(); }});
    wires.offer("plain", {[] { return wire::Plain(); }, 0});
    wires.offer("bf16", {[] { return wire::Bf16(); }, 0x1p-8});
    wires.offer("fp16", {[] { return wire::Fp16(); }, 0x1p-11});
    wires.offer("int8", {[] { return wire::Int8(); }, 0x1p-7});
    unused_policies.offer("keep-absent", [] { return unused::KeepAbsent(); });
    unused_policies.offer("zero-fill", [] { return unused::ZeroFill(); });
    unused_policies.offer("forbid", [] { return unused::Forbid(); });
    ways.offer("add", Way::add);
    ways.offer("slot", Way::slot);
    ways.offer("place", Way::place);
    ways.offer("own", Way::own);
  }

  /// Adds what `make` returns to the menu of its kind.
  template <class Make>
  void add(const std::string& name, Make make) {
    using Policy = std::invoke_result_t<const Make&>;
    if constexpr (Wire<Policy>) {
      wires.add(name, {std::move(make)});
    } else if constexpr (BucketingPolicy<Policy>) {
      bucketings.add(name, {[make](bucketing::BySize) { return make(); }, false});
    } else if constexpr (PrecisionPolicy<Policy>) {
      precisions.add(name, {std::move(make), false});
    } else {
      static_assert(
          UnusedPolicy<Policy>,
          "gradsync: Benchmark::add takes a wire, or a bucketing, precision or unused policy");
      unused_policies.add(name, std::move(make));
    }
  }

  [[nodiscard]] std::vector<const Names*> menus() const {
    return {&backends, &dtypes, &bucketings, &precisions, &wires, &unused_policies, &ways};
  }
};

}  // namespace gradsync::detail::bench
