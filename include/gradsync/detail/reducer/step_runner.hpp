#pragma once

#include <cstddef>
#include <exception>
#include <utility>

#include "gradsync/detail/reducer/bucket_sender.hpp"
#include "gradsync/detail/reducer/finalizer.hpp"
#include "gradsync/detail/reducer/record_writer.hpp"
#include "gradsync/detail/reducer/step_metrics.hpp"
#include "gradsync/detail/reducer/unused_check.hpp"

namespace gradsync::detail {

/// The order of a step's collectives: the weights, the buckets, the step record, and then the
/// repair, a new plan and the last scaling. On the host it runs on the communication thread.
///
/// Every rank takes the same branches, because each depends only on the combined record.
class StepRunner {
 public:
  /// The stages that it runs.
  struct Stages {
    StepProtocol& protocol;
    BucketSender& sender;
    RecordWriter& writer;
    UnusedCheck& unused;
    StepPin& pin;
    Replanner& replanner;
    Finalizer& finalizer;
    StepMetrics& metrics;
  };

  StepRunner(Stages stages, Channel& channel, Schedule& schedule, LocalGradients& local,
             StreamOrder& streams, const Declaration& declared, StepReport& report, Trace* trace)
      : stages_(stages),
        channel_(channel),
        schedule_(schedule),
        local_(local),
        streams_(streams),
        declared_(declared),
        report_(report),
        trace_(trace) {}

  /// Exchanges a bucket that has been launched.
  void send(std::size_t bucket) {
    begin();
    stages_.sender.send(bucket);
  }

  /// Ends the step, once every active bucket was sent. Returns an error that every rank has, after
  /// which the next step can run.
  std::exception_ptr conclude() {
    begin();
    streams_.catch_up();
    std::exception_ptr rejection = decide();
    StepRecord& record = stages_.protocol.combined();
    const bool reduced = report_.outcome == Outcome::reduced;
    const Bits used = record[StepRecord::used];
    const Bits late = record[StepRecord::late];

    report_.late.clear();
    if (reduced) {
      late.list(report_.late);
      stages_.sender.send_woken_buckets(used, late);
    }
    report_.replanned = !stages_.pin.active() && stages_.replanner.apply(record, declared_.step);
    if (!report_.late.empty()) {
      stages_.sender.repair(late);
      stages_.finalizer.squares().miss();
    }

    const PhaseMarker marker(channel_, trace_, {"finalise", declared_.step});
    local_.end_step(
        [&](ParamId id) { return reduced && (used[id] || stages_.unused.zero_filled(id)); },
        [&](ParamId id) { return !used[id]; });
    report_.unused.clear();
    if (reduced) {
      const double loss_scale = stages_.protocol.loss_scale();
      stages_.finalizer.finish(stages_.protocol.correction() / loss_scale, loss_scale != 1, used);
      stages_.unused.list_unused(used, report_.unused);
      if (!stages_.pin.active()) schedule_.note_use(used);
    } else {
      stages_.finalizer.drop(report_.outcome);
    }
    stages_.sender.end_step();
    stages_.pin.remember(record);
    return rejection;
  }

 private:
  /// Runs before the step's first collective.
  void begin() {
    if (stages_.sender.in_step()) return;
    stages_.sender.begin_step(stages_.protocol.agree_on_scales(declared_));
    stages_.finalizer.settle_wire();
    stages_.finalizer.squares().begin_step();
    if (schedule_.active().empty()) stages_.finalizer.squares().miss();
  }

  /// Sets the report's outcome. Returns the error of a step that is rejected.
  std::exception_ptr decide() {
    StepProtocol& protocol = stages_.protocol;
    {
      const PhaseMarker marker(channel_, trace_, {"the step record", declared_.step});
      stages_.writer.write(protocol.begin_record(declared_), declared_.contributes());
      stages_.metrics.write(protocol.mine());
      protocol.decide(declared_, report_);
      stages_.metrics.read(protocol.combined(), report_);
    }
    const auto reject = [&](const auto& error) {
      if (report_.outcome != Outcome::abandoned) report_.outcome = Outcome::rejected;
      return std::make_exception_ptr(error);
    };
    if (const auto error = stages_.pin.departure(protocol.combined(), declared_.step)) {
      return reject(*error);
    }
    if (report_.outcome != Outcome::reduced) return nullptr;
    const auto error = stages_.unused.judge(protocol.combined(), protocol.mine(), declared_.step);
    return error ? reject(*error) : nullptr;
  }

  Stages stages_;
  Channel& channel_;
  Schedule& schedule_;
  LocalGradients& local_;
  StreamOrder& streams_;
  const Declaration& declared_;
  StepReport& report_;
  Trace* trace_;
};

}  // namespace gradsync::detail
