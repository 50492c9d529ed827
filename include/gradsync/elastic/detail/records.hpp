#pragma once

// What the members of a job write to its store, as numbers and words with spaces between them.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradsync/core/errors.hpp"
#include "gradsync/core/parameter.hpp"

namespace gradsync::detail::elastic {

/// Tells a process from earlier ones with its rank.
using Token = std::uint64_t;

enum class Role : std::uint8_t {
  holder,    ///< It has the job's state.
  founder,   ///< It starts the job, and is yet to get the first rank's parameters.
  newcomer,  ///< It is yet to get the state of a running job.
};

struct Member {
  int rank = 0;
  Token token = 0;
  std::string address{};  ///< With `port`, where it can be probed. Empty for a thread.
  int port = 0;
  Role role = Role::newcomer;
  std::uint64_t since = 0;  ///< The generation that admitted it to a running job, or 0.

  static void fields(auto& self, auto& io) {
    io(self.rank, self.token, self.address, self.port, self.role, self.since);
  }
};

/// How far a rank has come. An operation is a step, or a collective of the user's.
struct Progress {
  std::uint64_t operations = 0;  ///< That have ended, dropped steps included.
  std::uint64_t steps = 0;

  static void fields(auto& self, auto& io) { io(self.operations, self.steps); }
};

/// What a rank is in when it checks in.
enum class Task : std::uint8_t { step, collective, setup, admission };

/// A member's part in choosing the next generation.
struct CheckIn {
  Task task = Task::step;
  Progress progress{};
  bool prepared = false;  ///< It has its task's result, and only lacks word that all have.
  Role role = Role::holder;
  std::vector<Token> unreachable{};  ///< Members.
  std::vector<Token> applicants{};   ///< Those that it can reach.

  static void fields(auto& self, auto& io) {
    io(self.task, self.progress, self.prepared, self.role, self.unreachable, self.applicants);
  }
};

/// One membership. The first that is written for a generation's number stands.
struct Generation {
  std::uint64_t number = 0;   ///< From 1.
  std::uint64_t founded = 0;  ///< The number of its job's first.
  int first_size = 0;         ///< How many members that had.
  /// The operations below `operations` count. The reducers are built anew after `steps` steps, and
  /// a step before that is dropped.
  Progress resume{};
  std::vector<Member> members{};  ///< By rank.
  std::vector<Token> refused{};   ///< Applicants that some member could not reach.

  static void fields(auto& self, auto& io) {
    io(self.number, self.founded, self.first_size, self.resume, self.members, self.refused);
  }

  /// The member's rank in the generation's backends, or -1.
  [[nodiscard]] int index_of(Token token) const noexcept {
    const auto found = std::ranges::find(members, token, &Member::token);
    return found == members.end() ? -1 : static_cast<int>(found - members.begin());
  }
};

/// A process's last word.
struct Farewell {
  enum class Kind : std::uint8_t {
    finished,
    failed,
    outvoted,  ///< Unlike the others it still counts, as one that is not of the majority.
  };
  Kind kind = Kind::finished;
  std::uint64_t operations = 0;

  static void fields(auto& self, auto& io) { io(self.kind, self.operations); }
};

inline std::vector<int> ranks_of(const std::vector<Member>& members) {
  std::vector<int> ranks;
  ranks.reserve(members.size());
  for (const Member& member : members) ranks.push_back(member.rank);
  return ranks;
}

template <class T>
bool contains(const std::vector<T>& items, const T& item) {
  return std::ranges::find(items, item) != items.end();
}

class RecordWriter {
 public:
  void operator()(const auto&... values) { (put(values), ...); }
  [[nodiscard]] const std::string& text() const noexcept { return text_; }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (std::integral<T> || std::is_enum_v<T>) {
      text_ += cat(static_cast<std::uint64_t>(value), " ");
    } else if constexpr (std::same_as<T, std::string>) {
      text_ += cat("'", value, " ");  // the mark keeps an empty one from vanishing
    } else if constexpr (requires { value.size(); }) {
      put(value.size());
      for (const auto& item : value) put(item);
    } else {
      T::fields(value, *this);
    }
  }

  std::string text_;
};

class RecordReader {
 public:
  explicit RecordReader(const std::string& text) : words_(text) {}
  void operator()(auto&... values) { (take(values), ...); }

 private:
  template <class T>
  void take(T& value) {
    if constexpr (std::integral<T> || std::is_enum_v<T>) {
      value = static_cast<T>(next<std::uint64_t>());
    } else if constexpr (std::same_as<T, std::string>) {
      value = next<std::string>().substr(1);
    } else if constexpr (requires { value.size(); }) {
      for (auto left = next<std::size_t>(); left > 0; --left) take(value.emplace_back());
    } else {
      T::fields(value, *this);
    }
  }

  template <class T>
  T next() {
    T value{};
    if (words_ >> value) return value;
    throw MembershipError("a record in the job's store is damaged. Give the job a new store.");
  }

  std::istringstream words_;
};

template <class Record>
std::string encode(const Record& record) {
  RecordWriter writer;
  writer(record);
  return writer.text();
}

template <class Record>
Record decode(const std::string& text) {
  Record record;
  RecordReader{text}(record);
  return record;
}

}  // namespace gradsync::detail::elastic
