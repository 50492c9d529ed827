#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/phase_marker.hpp"
#include "gradsync/detail/comm/staging.hpp"
#include "gradsync/detail/reducer/bucket_exchange.hpp"

namespace gradsync::detail {

/// Runs the collectives that carry a step's gradients: each bucket, and then the repair of the
/// contributions that missed theirs. On the host it runs on the communication thread.
class BucketSender {
 public:
  BucketSender(Channel& channel, Schedule& schedule, LocalGradients& local,
               BucketExchange& exchange, const Declaration& declared, StepReport& report,
               Trace* trace)
      : channel_(channel),
        schedule_(schedule),
        local_(local),
        exchange_(exchange),
        declared_(declared),
        report_(report),
        trace_(trace),
        staging_(channel) {}

  [[nodiscard]] bool in_step() const noexcept { return scales_.has_value(); }

  void begin_step(Scales scales) {
    scales_ = scales;
    sent_before_ = channel_.total_bytes_sent();
    bucket_began_.resize(schedule_.plan().size());
  }

  /// Exchanges a bucket that has been launched.
  void send(std::size_t bucket) {
    const PhaseMarker marker(channel_, trace_, {"bucket", declared_.step, bucket});
    const std::size_t before = channel_.total_bytes_sent();
    exchange_.run(bucket, *scales_);
    report_.buckets[bucket].bytes_sent = channel_.total_bytes_sent() - before;
    report_.buckets[bucket].time = Clock::now() - marker.began();
    bucket_began_[bucket] = marker.began();
  }

  /// Sends the dormant buckets that some rank has used after all. Their used parameters join the
  /// report's late ones.
  void send_woken_buckets(Bits used, Bits late) {
    const Plan& plan = schedule_.plan();
    for (std::size_t b = 0; b < plan.size(); ++b) {
      if (!schedule_[b].dormant) continue;
      bool woken = false;
      for (const Piece& piece : plan[b]) {
        woken = woken || used[piece.id];
        if (used[piece.id] && !late[piece.id] && piece.offset == 0)
          report_.late.push_back(piece.id);
      }
      if (!woken) continue;
      local_.launch(plan[b]);
      send(b);
    }
    sort_indices(report_.late, [](ParamId a, ParamId b) { return a < b; });
  }

  /// Reduces the side buffers of the `late` parameters, and adds the results to their gradients.
  void repair(Bits late) {
    const PhaseMarker marker(channel_, trace_, {"the repair of late parts", declared_.step});
    if (schedule_.wire().traits().repairs) {
      const Plan& plan = schedule_.plan();
      const auto is_late = [&](const Piece& piece) { return late[piece.id]; };
      for (std::size_t b = 0; b < plan.size(); ++b) {
        if (std::ranges::any_of(plan[b], is_late)) exchange_.run_on_late_parts(b, *scales_);
      }
      return;
    }
    const auto sum = [&](View view) { channel_.all_reduce({&view, 1}, scales_->common); };
    for (const ParamId id : report_.late) {
      if (!late[id]) continue;  // it only woke its bucket
      staging_.pass(schedule_.scratch(),
                    {schedule_.gradients().view(id), local_.late_source(id), scales_->local, true},
                    sum);
    }
    staging_.flush(sum);
  }

  /// Reports the step's bytes, and the time that its buckets took before `start_finish`.
  void end_step() {
    report_.bytes_sent = channel_.total_bytes_sent() - sent_before_;
    report_.hidden = {};
    for (std::size_t b = 0; b < report_.buckets.size(); ++b) {
      const Seconds head_start = declared_.finish_began - bucket_began_[b];
      report_.hidden += std::clamp(head_start, Seconds::zero(), report_.buckets[b].time);
    }
    scales_.reset();
  }

 private:
  Channel& channel_;
  Schedule& schedule_;
  LocalGradients& local_;
  BucketExchange& exchange_;
  const Declaration& declared_;
  StepReport& report_;
  Trace* trace_;
  Staging staging_;
  std::optional<Scales> scales_;
  std::size_t sent_before_ = 0;
  std::vector<Clock::time_point> bucket_began_;
};

}  // namespace gradsync::detail
