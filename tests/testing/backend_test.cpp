#include <cmath>
#include <gradsync/backend/threads.hpp>
#include <thread>

#include "testing/verdicts.hpp"

namespace conformance {
namespace {

enum class BackendFlaw : std::uint8_t {
  drops_top_bit,
  no_scale,
  first_view_only,
  overruns,
  rounds_apart,
  root_zero_only,
  equal_slices_only,
  broadcasts_no_bf16,
  gathers_no_bytes,
  sends_no_int32,
  wrong_error,
  one_thread_only,
  silent_abort,
  no_deadline,
};

/// `Threads`, with one thing wrong.
class FlawedBackend : public backend::Threads {
 public:
  FlawedBackend(Threads end, BackendFlaw flaw) : Threads(std::move(end)), flaw_(flaw) {}

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    Threads::combine_bits(words, watch);
    if (flaw_ == BackendFlaw::drops_top_bit && words.size() > 100) words.back() ^= 1ULL << 63U;
  }

  void all_reduce(std::span<const View> given, double scale, Watch& watch) {
    std::vector<View> views(given.begin(), given.end());
    if (flaw_ == BackendFlaw::first_view_only) views.resize(1);
    if (flaw_ == BackendFlaw::overruns && views.size() > 1) ++views.back().count;
    Watch endless;
    try {
      Threads::all_reduce(views, flaw_ == BackendFlaw::no_scale ? 1 : scale,
                          flaw_ == BackendFlaw::no_deadline ? endless : watch);
    } catch (const PeerError&) {
      if (flaw_ == BackendFlaw::wrong_error) throw BackendError("connection reset");
      throw;
    }
    if (flaw_ == BackendFlaw::rounds_apart && rank() == 1 && views[0].dtype == DType::f64) {
      views[0].as<double>()[0] = std::nextafter(views[0].as<double>()[0], 0);
    }
  }

  void broadcast(View view, int root, Watch& watch) {
    if (flaw_ == BackendFlaw::one_thread_only && std::this_thread::get_id() != home_) {
      throw BackendError("wrong thread");
    }
    if (flaw_ == BackendFlaw::broadcasts_no_bf16 && view.dtype == DType::bf16) return;
    Threads::broadcast(view, flaw_ == BackendFlaw::root_zero_only ? 0 : root, watch);
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    if (flaw_ == BackendFlaw::gathers_no_bytes && view.dtype == DType::u8) return;
    const bool equal =
        bounds[1] * (bounds.size() - 1) == bounds.back() && bounds[2] == 2 * bounds[1];
    if (equal || flaw_ != BackendFlaw::equal_slices_only) Threads::all_gather(view, bounds, watch);
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    if (flaw_ == BackendFlaw::sends_no_int32 && send.dtype == DType::i32) return;
    Threads::all_to_all(send, bounds, receive, watch);
  }

  void abort(std::string_view reason) noexcept {
    if (flaw_ != BackendFlaw::silent_abort) Threads::abort(reason);
  }

 private:
  BackendFlaw flaw_;
  std::thread::id home_ = std::this_thread::get_id();
};

testing::Report report_of_rank_0(BackendFlaw flaw, Seconds deadline = Seconds(60)) {
  testing::Report first;
  run_threads(2, [&](backend::Threads end) {
    const auto connect = [&] { return FlawedBackend(end.duplicate(), flaw); };
    testing::Report report = testing::check_backend(connect, deadline);
    if (end.rank() == 0) first = std::move(report);
  });
  return first;
}

TEST_CASE("Threads passes the backend suite") {
  for (const int ranks : {1, 2, 5}) {
    run_threads(ranks, [](backend::Threads end) {
      const testing::Report report = testing::check_backend([&] { return end.duplicate(); });
      check_passes(report);
      CHECK(report.rules.size() == (end.size() == 1 ? 6 : 8));
    });
  }
}

TEST_CASE("the backend suite finds each flaw, under the rule that it breaks") {
  using enum BackendFlaw;
  check_breaks(report_of_rank_0(drops_top_bit), "the OR", "word 3001");
  check_breaks(report_of_rank_0(no_scale), "scaled sum", "for fp32 in the backend's memory");
  check_breaks(report_of_rank_0(first_view_only), "scaled sum", "should be");
  check_breaks(report_of_rank_0(overruns), "scaled sum", "element 40008");
  check_breaks(report_of_rank_0(rounds_apart), "same bits", "for fp64");
  check_breaks(report_of_rank_0(root_zero_only), "broadcast", "from rank 1");
  check_breaks(report_of_rank_0(equal_slices_only), "slices", "after all_gather");
  check_breaks(report_of_rank_0(broadcasts_no_bf16), "broadcast", "as bf16");
  check_breaks(report_of_rank_0(gathers_no_bytes), "slices", "after all_gather");
  check_breaks(report_of_rank_0(sends_no_int32), "slices", "as int32, after all_to_all");
  check_breaks(report_of_rank_0(one_thread_only), "another thread", "wrong thread");
}

TEST_CASE("an error of the wrong type breaks one rule, and the ranks go on together") {
  const testing::Report report = report_of_rank_0(BackendFlaw::wrong_error);
  check_breaks(report, "abort", "connection reset");
  CHECK_MESSAGE(report.rules.back().failure.empty(), report.text());
}

TEST_CASE("the backend suite ends, and says so, when a backend ignores aborts or deadlines") {
  check_breaks(report_of_rank_0(BackendFlaw::silent_abort, Seconds(2)), "abort",
               "until the deadline");
  check_breaks(report_of_rank_0(BackendFlaw::no_deadline, Seconds(2)), "deadline",
               "past its deadline");
}

}  // namespace
}  // namespace conformance
