#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "gradsync/backend/detail/mpi/window.hpp"
#include "gradsync/backend/detail/traffic.hpp"
#include "gradsync/core/backend.hpp"

namespace gradsync::detail {

/// Collectives made of non-blocking messages. Sums are taken by a slice's owner, in rank order.
class MpiCollectives {
 public:
  MpiCollectives(MpiConnection& connection, std::size_t chunk_bytes)
      : connection_(connection),
        window_(connection, chunk_bytes),
        everyone_(static_cast<std::size_t>(connection.size())),
        sources_(everyone_.size()) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
  }

  [[nodiscard]] MpiWindow& window() noexcept { return window_; }
  [[nodiscard]] std::span<const int> everyone() const noexcept { return everyone_; }

  void all_reduce(std::span<const int> ranks, std::span<const View> views, double scale,
                  Watch& watch) {
    if (views.empty()) return;
    if (ranks.size() == 1) {
      for (const View& view : views) run_transfer({view, view, scale});
      return;
    }
    ViewSequence sequence(views);
    const Members members = members_of(ranks);
    const std::size_t span = members.chunk * ranks.size();
    // A round is one stretch of the sequence, shared out evenly, so that lookups stay close
    // together.
    const auto owned = [&](std::size_t member, std::size_t round) {
      const ByteRange stretch = sequence.whole().part(round, span);
      return stretch.part(member, parts(parts(stretch.size(), ranks.size()), 64) * 64);
    };
    reduce(members, sequence, parts(sequence.whole().size(), span), owned, views[0].dtype, scale,
           true, watch);
  }

  /// `MPI_Iallreduce`, for fp32 and fp64.
  void native_all_reduce(std::span<const View> views, double scale, Watch& watch) {
    const DType dtype = views[0].dtype;
    ViewSequence sequence(views);
    const std::size_t chunk = window_.chunk_bytes();
    const auto post = [&](Round& round, std::size_t index) {
      const ByteRange range = sequence.whole().part(index, chunk);
      std::byte* data = window_.present(sequence, range, round.out);
      if (data == round.out) round.staged.push_back({range, data});
      require_mpi(
          MPI_Iallreduce(MPI_IN_PLACE, data, static_cast<int>(range.size() / size_of(dtype)),
                         dtype == DType::f64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, connection_.comm(),
                         &round.requests.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Iallreduce");
    };
    window_.pipeline(parts(sequence.whole().size(), chunk), sequence, watch, post, nothing);
    connection_.count_sent(sent_by_all_reduce(sequence.whole().size(), connection_.size()));
    for (const View& view : views) run_transfer({view, view, scale});
  }

  void reduce_scatter(std::span<const int> ranks, View view, Bounds bounds, double scale,
                      Watch& watch) {
    ViewSequence sequence({&view, 1});
    const Members members = members_of(ranks);
    const Slices owned{bounds, size_of(view.dtype), members.chunk};
    reduce(members, sequence, owned.rounds(), owned, view.dtype, scale, false, watch);
  }

  void all_gather(std::span<const int> ranks, View view, Bounds bounds, Watch& watch) {
    ViewSequence sequence({&view, 1});
    const Members members = members_of(ranks);
    const Slices owned{bounds, size_of(view.dtype), members.chunk};
    const auto post = [&](Round& round, std::size_t index) {
      const ByteRange mine = owned(members.me, index);
      const std::byte* data = mine.empty() ? nullptr : window_.present(sequence, mine, round.out);
      share(members, round, index, sequence, owned, data);
    };
    window_.pipeline(owned.rounds(), sequence, watch, post, nothing);
  }

  void all_to_all(std::span<const int> ranks, ConstView send, Bounds bounds, View receive,
                  Watch& watch) {
    const View readable(const_cast<void*>(send.data), send.count, send.dtype);  // only read
    ViewSequence source({&readable, 1});
    ViewSequence target({&receive, 1});
    const Members members = members_of(ranks);
    const Slices owned{bounds, size_of(send.dtype), members.chunk};
    const ConstView kept = slice_of(send, bounds, static_cast<int>(members.me));
    const auto post = [&](Round& round, std::size_t index) {
      members.for_each_peer([&](std::size_t member, int peer) {
        const ByteRange row{member * kept.bytes(), (member + 1) * kept.bytes()};
        if (const ByteRange range = row.part(index, members.chunk); !range.empty()) {
          window_.receive(round, target, range, members.row(round.in, member), peer,
                          MpiConnection::outbound);
        }
      });
      send_to_owners(members, round, index, source, owned);
    };
    window_.pipeline(owned.rounds(), target, watch, post, nothing);
    run_transfer({receive.slice(members.me * kept.count, kept.count), kept});
  }

  /// Down a binomial tree, a chunk at a time.
  void broadcast(View view, int root, Watch& watch) {
    ViewSequence sequence({&view, 1});
    const int size = connection_.size();
    const int position = (connection_.rank() - root + size) % size;
    const int reach = position == 0 ? size : position & -position;
    const std::size_t chunk = window_.chunk_bytes();
    const auto take = [&](Round& round, std::size_t index) {
      const ByteRange range = sequence.whole().part(index, chunk);
      if (position == 0) return;
      window_.receive(round, sequence, range, round.in, (position - reach + root) % size,
                      MpiConnection::outbound);
    };
    const auto pass_on = [&](Round& round, std::size_t index) {
      if (reach == 1 || position + 1 == size) return;
      const ByteRange range = sequence.whole().part(index, chunk);
      const std::byte* data = window_.present(sequence, range, round.out);
      for (int step = 1; step < reach && position + step < size; step *= 2) {
        connection_.send(data, range.size(), (position + step + root) % size,
                         MpiConnection::outbound, round.requests);
      }
    };
    window_.pipeline(parts(view.bytes(), chunk), sequence, watch, take, pass_on);
  }

  /// Each round doubles the number of ranks that a rank has heard from. Hearing twice from one does
  /// no harm to an OR, so any number of ranks takes log2 rounds.
  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    const int size = connection_.size();
    Round& round = window_.only_round();
    const std::size_t most = window_.chunk_bytes() / sizeof(std::uint64_t);
    for (std::size_t first = 0; first < words.size(); first += most) {
      const auto part = words.subspan(first, std::min(most, words.size() - first));
      for (int step = 1; step < size; step *= 2) {
        std::memcpy(round.out, part.data(), part.size_bytes());
        connection_.receive(round.in, part.size_bytes(), (connection_.rank() - step + size) % size,
                            MpiConnection::control, round.requests);
        connection_.send(round.out, part.size_bytes(), (connection_.rank() + step) % size,
                         MpiConnection::control, round.requests);
        connection_.wait(round.requests, watch);
        const auto* received = reinterpret_cast<const std::uint64_t*>(round.in);
        for (std::size_t i = 0; i < part.size(); ++i) part[i] |= received[i];
      }
    }
  }

 private:
  using Round = MpiWindow::Round;

  /// The ranks of one collective. A member is a position among them.
  struct Members {
    std::span<const int> ranks;
    std::size_t me;
    std::size_t chunk;

    [[nodiscard]] std::byte* row(std::byte* area, std::size_t member) const noexcept {
      return area + (member * chunk);
    }

    /// Each rank begins with its own neighbour, so that they do not all address rank 0 first.
    template <class Visit>
    void for_each_peer(Visit visit) const {
      for (std::size_t step = 1; step < ranks.size(); ++step) {
        const std::size_t member = (me + step) % ranks.size();
        visit(member, ranks[member]);
      }
    }
  };

  /// Maps a member and a round to a chunk of that member's slice.
  struct Slices {
    Bounds bounds;
    std::size_t element;
    std::size_t chunk;

    ByteRange operator()(std::size_t member, std::size_t round) const noexcept {
      return ByteRange{bounds[member] * element, bounds[member + 1] * element}.part(round, chunk);
    }

    [[nodiscard]] std::size_t rounds() const noexcept {
      std::size_t longest = 0;
      for (std::size_t r = 1; r < bounds.size(); ++r) {
        longest = std::max(longest, bounds[r] - bounds[r - 1]);
      }
      return parts(longest * element, chunk);
    }
  };

  static void nothing(Round& /*round*/, std::size_t /*index*/) noexcept {}

  static std::size_t parts(std::size_t total, std::size_t length) noexcept {
    return (total + length - 1) / length;
  }

  [[nodiscard]] Members members_of(std::span<const int> ranks) const noexcept {
    const auto me =
        std::lower_bound(ranks.begin(), ranks.end(), connection_.rank()) - ranks.begin();
    return {ranks, static_cast<std::size_t>(me), window_.chunk_among(ranks.size())};
  }

  template <class Owned>
  void reduce(const Members& members, ViewSequence& sequence, std::size_t rounds, Owned owned,
              DType dtype, double scale, bool then_share, Watch& watch) {
    const auto scatter = [&](Round& round, std::size_t index) {
      if (const ByteRange mine = owned(members.me, index); !mine.empty()) {
        members.for_each_peer([&](std::size_t member, int peer) {
          connection_.receive(members.row(round.in, member), mine.size(), peer,
                              MpiConnection::outbound, round.requests);
        });
      }
      send_to_owners(members, round, index, sequence, owned);
    };
    const auto sum_and_share = [&](Round& round, std::size_t index) {
      const ByteRange mine = owned(members.me, index);
      const std::byte* data =
          mine.empty() ? nullptr : sum(members, round, sequence, mine, dtype, scale);
      if (then_share) share(members, round, index, sequence, owned, data);
    };
    window_.pipeline(rounds, sequence, watch, scatter, sum_and_share);
  }

  template <class Owned>
  void send_to_owners(const Members& members, Round& round, std::size_t index,
                      ViewSequence& sequence, Owned owned) {
    members.for_each_peer([&](std::size_t member, int peer) {
      if (const ByteRange range = owned(member, index); !range.empty()) {
        connection_.send(window_.present(sequence, range, members.row(round.out, member)),
                         range.size(), peer, MpiConnection::outbound, round.requests);
      }
    });
  }

  /// Sums the received rows and this rank's own chunk into that chunk. Returns the result where MPI
  /// may read it.
  const std::byte* sum(const Members& members, Round& round, ViewSequence& sequence, ByteRange mine,
                       DType dtype, double scale) {
    std::byte* stage = members.row(round.out, members.me);
    std::byte* own = sequence.find(mine);
    if (own == nullptr) sequence.read(mine, stage);
    for (std::size_t member = 0; member < members.ranks.size(); ++member) {
      sources_[member] = members.row(round.in, member);
    }
    sources_[members.me] = own == nullptr ? stage : own;
    std::byte* lent = window_.lend(sequence, mine);
    const std::array<void*, 2> targets{lent == nullptr ? stage : lent, own};
    const bool both = lent == nullptr && own != nullptr;
    sum_into({{targets.data(), both ? 2U : 1U}, sources_.data(), members.ranks.size()},
             mine.size() / size_of(dtype), dtype, scale);
    if (own == nullptr) sequence.write(mine, stage);
    return static_cast<std::byte*>(targets[0]);
  }

  /// Sends `data`, this rank's chunk, to every peer, and receives theirs.
  template <class Owned>
  void share(const Members& members, Round& round, std::size_t index, ViewSequence& sequence,
             Owned owned, const std::byte* data) {
    const std::size_t bytes = owned(members.me, index).size();
    members.for_each_peer([&](std::size_t member, int peer) {
      if (const ByteRange range = owned(member, index); !range.empty()) {
        window_.receive(round, sequence, range, members.row(round.in, member), peer,
                        MpiConnection::inbound);
      }
      if (bytes > 0) connection_.send(data, bytes, peer, MpiConnection::inbound, round.requests);
    });
  }

  MpiConnection& connection_;
  MpiWindow window_;
  std::vector<int> everyone_;
  std::vector<const void*> sources_;
};

}  // namespace gradsync::detail
