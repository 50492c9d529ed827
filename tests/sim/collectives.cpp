#include "sim/collectives.hpp"

#include <algorithm>
#include <cstring>

#include "sim/world.hpp"

namespace sim {
namespace {

std::size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclFloat32:
    case ncclInt32: return 4;
    case ncclFloat64:
    case ncclInt64: return 8;
    default: return 1;
  }
}

struct Range {
  std::uintptr_t begin;
  std::size_t bytes;
  [[nodiscard]] bool overlaps(Range other) const {
    return bytes > 0 && other.bytes > 0 && begin < other.begin + other.bytes &&
           other.begin < begin + bytes;
  }
};

std::size_t unit(const NcclCall& call) { return call.count * size_of(call.type); }

Range input(const Group& group, const NcclCall& call) {
  std::size_t units = call.kind == Kind::reduce_scatter ? static_cast<std::size_t>(group.size) : 1;
  if (call.kind == Kind::receive || (call.kind == Kind::broadcast && call.peer != group.rank)) {
    units = 0;
  }
  return {reinterpret_cast<std::uintptr_t>(call.from), units * unit(call)};
}

Range output(const Group& group, const NcclCall& call) {
  std::size_t units = call.kind == Kind::all_gather ? static_cast<std::size_t>(group.size) : 1;
  if (call.kind == Kind::send || (call.kind == Kind::reduce && call.peer != group.rank)) units = 0;
  return {reinterpret_cast<std::uintptr_t>(call.to), units * unit(call)};
}

// What one rank sends on a ring. A reduction ends at its root, and a broadcast at the rank before
// its root. NCCL may choose another algorithm, so this is a model.
std::size_t bytes_sent(const Group& group, const NcclCall& call) {
  const auto ranks = static_cast<std::size_t>(group.size);
  switch (call.kind) {
    case Kind::all_reduce: return 2 * (ranks - 1) * unit(call) / ranks;
    case Kind::reduce_scatter:
    case Kind::all_gather: return (ranks - 1) * unit(call);
    case Kind::broadcast: return (group.rank + 1) % group.size == call.peer ? 0 : unit(call);
    case Kind::reduce:
    case Kind::send: return group.rank == call.peer ? 0 : unit(call);
    default: return 0;
  }
}

std::string shape(const NcclCall& call) {
  return " count " + std::to_string(call.count) + " type " + std::to_string(call.type);
}

// Each hop of a ring rounds to the element type, and each chunk starts at another rank.
template <class T, class Wide>
void fold(std::span<const char* const> parts, std::size_t count, ncclRedOp_t op, char* to) {
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t first = i * parts.size() / count;
    T result{};
    for (std::size_t hop = 0; hop < parts.size(); ++hop) {
      T value;
      std::memcpy(static_cast<void*>(&value), parts[(first + hop) % parts.size()] + (i * sizeof(T)),
                  sizeof(T));
      const auto a = static_cast<Wide>(result);
      const auto b = static_cast<Wide>(value);
      result = hop == 0 ? value : static_cast<T>(op == ncclMax ? std::max(a, b) : a + b);
    }
    std::memcpy(to + (i * sizeof(T)), &result, sizeof(T));
  }
}

void reduce(const NcclCall& call, std::span<const char* const> parts, char* to) {
  if (call.op != ncclSum && call.op != ncclMax) return fault("only sums and maxima are simulated");
  switch (call.type) {
    case ncclFloat32: return fold<float, float>(parts, call.count, call.op, to);
    case ncclFloat64: return fold<double, double>(parts, call.count, call.op, to);
    case ncclFloat16: return fold<__half, float>(parts, call.count, call.op, to);
    case ncclBfloat16: return fold<__nv_bfloat16, float>(parts, call.count, call.op, to);
    case ncclUint8: return fold<std::uint8_t, int>(parts, call.count, call.op, to);
    default: return fault("reductions of this type are not simulated");
  }
}

}  // namespace

void Group::count(Counts& counts) const {
  ++counts.collectives;
  counts.nccl_calls += calls.size();
  for (const NcclCall& call : calls) counts.bytes_sent += bytes_sent(*this, call);
}

void Group::check_addresses() const {
  for (const NcclCall& call : calls) {
    const Range in = input(*this, call);
    const Range out = output(*this, call);
    const std::size_t own = static_cast<std::size_t>(rank) * unit(call);
    if (in.overlaps(out) && in.begin + (call.kind == Kind::reduce_scatter ? own : 0) !=
                                out.begin + (call.kind == Kind::all_gather ? own : 0)) {
      fault("an NCCL call is in place at the wrong offset");
    }
    for (const NcclCall& other : calls) {
      if (&other != &call &&
          (out.overlaps(input(*this, other)) || out.overlaps(output(*this, other)))) {
        fault("a call in an NCCL group depends on another");
      }
    }
  }
}

Letter Group::send(const std::string& predecessor) const {
  Letter letter{{"calls", ""}, {"after", predecessor}};
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const NcclCall& call = calls[i];
    if (call.kind == Kind::receive) continue;
    std::string label = std::to_string(i);
    if (call.kind == Kind::send) {
      label = "to " + std::to_string(call.peer) + shape(call);
    } else {
      letter["calls"] += "(kind " + std::to_string(static_cast<int>(call.kind)) + shape(call) +
                         " op " + std::to_string(call.op) + " root " + std::to_string(call.peer) +
                         ")";
    }
    const std::size_t bytes = input(*this, call).bytes;
    if (bytes == 0) continue;
    if (sizes_only()) {
      note(call.from, bytes, false);
      letter[label] = "";
    } else {
      letter[label].assign(static_cast<char*>(touch(call.from, bytes, size_of(call.type), false)),
                           bytes);
    }
  }
  return letter;
}

void Group::receive(std::span<const std::shared_ptr<const Letter>> letters) const {
  const std::string to_me = "to " + std::to_string(rank) + " ";
  std::ptrdiff_t unclaimed = 0;
  for (const auto& letter : letters) {
    if (letter->at("calls") != letters[0]->at("calls")) {
      return fault("ranks disagree about a collective: " + letter->at("calls") + " and " +
                   letters[0]->at("calls"));
    }
    if (letter->at("after") != letters[0]->at("after")) {
      return fault("ranks launch on two communicators in different orders");
    }
    for (const auto& part : *letter) unclaimed += part.first.starts_with(to_me) ? 1 : 0;
  }
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const NcclCall& call = calls[i];
    const std::size_t bytes = output(*this, call).bytes;
    if (bytes == 0) continue;
    char* to = nullptr;
    if (sizes_only()) {
      note(call.to, bytes, true);
    } else {
      to = static_cast<char*>(touch(call.to, bytes, size_of(call.type), true));
    }
    if (call.kind == Kind::receive || call.kind == Kind::broadcast) {
      const Letter& letter = *letters[static_cast<std::size_t>(call.peer)];
      const auto part = letter.find(call.kind == Kind::receive ? to_me + shape(call).substr(1)
                                                               : std::to_string(i));
      if (part == letter.end()) return fault("ranks disagree: a receive has no matching send");
      if (to != nullptr) part->second.copy(to, bytes);
      unclaimed -= call.kind == Kind::receive ? 1 : 0;
      continue;
    }
    if (to == nullptr) continue;
    const std::size_t offset =
        call.kind == Kind::reduce_scatter ? static_cast<std::size_t>(rank) * bytes : 0;
    std::vector<const char*> parts;
    for (const auto& letter : letters)
      parts.push_back(letter->at(std::to_string(i)).data() + offset);
    if (call.kind != Kind::all_gather) {
      reduce(call, parts, to);
      continue;
    }
    for (const char* part : parts) to = std::copy_n(part, unit(call), to);
  }
  if (unclaimed != 0) fault("ranks disagree: a send has no matching receive");
}

void Group::leave_rubbish() const {
  for (const NcclCall& call : calls) {
    const std::size_t bytes = output(*this, call).bytes;
    if (bytes > 0 && !sizes_only()) std::memset(touch(call.to, bytes, 1, true), 0xff, bytes);
  }
}

}  // namespace sim
