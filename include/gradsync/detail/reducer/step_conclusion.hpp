#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/unused_check.hpp"
#include "gradsync/detail/reducer/results.hpp"
#include "gradsync/detail/comm/phase_marker.hpp"
#include "gradsync/detail/comm/staging.hpp"
#include "gradsync/detail/plan/order_drift.hpp"

namespace gradsync::detail {

/// A step's communication: its buckets, record, repair, and the changes that follow from the
/// record. On the host it runs on the communication thread. Every rank takes the same branches,
/// because each depends only on the combined record.
class Protocol {
 public:
  Protocol(Parts& parts, unused::Any unused)
      : parts_(parts),
        channel_(parts.channel),
        exchange_(channel_, parts.schedule, parts.intake),
        staging_(channel_),
        weights_(channel_, parts.options.reduction),
        absences_(parts.model, channel_, std::move(unused)),
        mine_(parts.model.size(), static_cast<std::size_t>(channel_.size())),
        record_(mine_),
        previous_(mine_) {
    drift_.planned(parts.model, parts.schedule.order());
  }

  /// Exchanges a closed bucket.
  void send(std::size_t bucket) {
    begin();
    const PhaseMarker marker(channel_, trace(), {"bucket", step(), bucket});
    exchange_.run(bucket, *scales_);
    BucketReport& report = parts_.report.buckets[bucket];
    report.bytes_sent = channel_.take_bytes();
    report.time = Clock::now() - marker.began();
    bucket_began_[bucket] = marker.began();
  }

  /// Ends the step, once every active bucket was sent. Returns an error that every rank has, after
  /// which the next step can run.
  std::exception_ptr conclude() {
    begin();
    parts_.intake.streams().catch_up();
    combine_records();
    StepReport& report = parts_.report;
    std::exception_ptr error = decide_outcome();
    const bool reduced = report.outcome == Outcome::reduced;
    const Bits used = record_[StepRecord::used];

    report.late.clear();
    if (reduced) {
      record_[StepRecord::late].list(report.late);
      wake_dormant_buckets();
    }
    report.replanned = !parts_.pinned && replan();
    if (!report.late.empty()) repair();

    const PhaseMarker marker(channel_, trace(), {"finalise", step()});
    parts_.intake.end_step(
        [&](ParamId id) { return reduced && (used[id] || absences_.zero_filled(id)); },
        [&](ParamId id) { return !used[id]; });
    if (reduced) {
      finalize();
      if (!parts_.pinned) parts_.schedule.note_use(used);
    } else {
      parts_.finalizer.drop(report.outcome == Outcome::abandoned ||
                            report.outcome == Outcome::rejected);
    }
    complete_report();
    parts_.forecast.end_step();
    scales_.reset();
    if (!parts_.pinned) previous_ = record_;
    return error;
  }

  /// The record of a step whose device work is the replay of a captured one.
  void replay() {
    channel_.begin({"a replay", step()});
    mine_.reset();
    mine_.put(StepRecord::step, step());
    mine_.put(StepRecord::plan, ~parts_.schedule.hash());
    if (parts_.declared.tag) mine_.put(StepRecord::tag, *parts_.declared.tag);
    record_ = mine_;
    channel_.combine_bits(record_.words());
    require_agreement(channel_, record_, mine_, step());
  }

  [[nodiscard]] CombinedNote combined_note() const noexcept {
    return {record_.disputed(StepRecord::fingerprint), record_.adapter_flags()};
  }
  [[nodiscard]] int last_rank_with_data() const noexcept { return last_with_data_; }

 private:
  [[nodiscard]] std::uint64_t step() const noexcept { return parts_.declared.step; }
  [[nodiscard]] Trace* trace() const noexcept { return parts_.options.trace.get(); }

  void begin() {
    if (scales_) return;
    (void)channel_.take_bytes();
    bucket_began_.resize(parts_.schedule.plan().size());
    scales_ = weights_.agree(parts_.declared);
    scales_->feedback = parts_.declared.weight > 0 && !parts_.declared.out_of_data;
    parts_.finalizer.settle_residuals();
  }

  void write_record() {
    const Declaration& declared = parts_.declared;
    const auto rank = static_cast<std::size_t>(channel_.rank());
    const bool weighted = declared.weight > 0;
    const bool contributes = weighted && declared.ending == Ending::normal;
    mine_.reset();
    mine_.put(StepRecord::step, declared.step);
    mine_.put(StepRecord::plan, parts_.schedule.hash() + (parts_.pinned > 0 ? 1 : 0));
    if (declared.tag) mine_.put(StepRecord::tag, *declared.tag);
    mine_.put(StepRecord::fingerprint, declared.note.fingerprint);
    mine_.put_adapter_flags(declared.note.flags);
    if (contributes)
      mine_.put(StepRecord::loss_scale, same_bits<std::uint64_t>(declared.loss_scale));
    mine_[StepRecord::weighted].set(rank, weighted);
    mine_[StepRecord::abandoned].set(rank, declared.ending == Ending::abandon);
    mine_[StepRecord::joined].set(rank, declared.ending == Ending::joined);
    mine_.flags().set(StepRecord::stable_places, parts_.intake.has_places());

    const Bits used = mine_[StepRecord::used];
    const Bits missing = mine_[StepRecord::missing];
    const Bits late = mine_[StepRecord::late];
    const Bits unfrozen = mine_[StepRecord::unfrozen];
    for (ParamId id = 0; id < parts_.model.size(); ++id) {
      const Intake::Cell& cell = parts_.intake[id];
      unfrozen.set(id, !cell.wants_frozen);
      if (!contributes) continue;
      const bool live = !parts_.model[id].frozen;
      const bool here =
          cell.filled || cell.side_filled || (cell.stable && live && !parts_.forecast.skipped(id));
      used.set(id, here);
      missing.set(id, live && !cell.wants_frozen && !here);
      late.set(id, cell.side_filled);
    }

    if (!contributes || parts_.pinned) return;
    const auto arrivals = parts_.forecast.learn();
    if (rank == 0 && parts_.schedule.follows_arrivals()) {
      mine_.flags().set(StepRecord::new_order, drift_.observe(parts_.model, arrivals));
    }
  }

  void combine_records() {
    const PhaseMarker marker(channel_, trace(), {"the step record", step()});
    write_record();
    const Seconds finishing = Clock::now() - parts_.declared.finish_began;
    mine_.put_time(static_cast<std::size_t>(channel_.rank()), finishing);
    record_ = mine_;
    channel_.combine_bits(record_.words());
    // All ranks get the record at about one time, so no clocks need to be compared.
    parts_.report.waited = Clock::now() - parts_.declared.finish_began - record_.shortest_time();
    require_agreement(channel_, record_, mine_, step());
  }

  std::exception_ptr decide_outcome() {
    StepReport& report = parts_.report;
    record_[StepRecord::abandoned].list(report.abandoned_by);
    record_[StepRecord::joined].list(report.joined);
    report.total_weight = weights_.total(record_[StepRecord::weighted].count());
    for (int rank = 0; rank < channel_.size(); ++rank) {
      if (!record_[StepRecord::joined][static_cast<std::size_t>(rank)]) last_with_data_ = rank;
    }

    report.outcome = report.abandoned_by.empty() ? Outcome::rejected : Outcome::abandoned;
    if (parts_.pinned) {
      if (auto departure = departure_from(previous_, record_, parts_.model, step())) {
        return std::make_exception_ptr(*departure);
      }
    }
    if (!report.abandoned_by.empty()) return nullptr;
    if (std::cmp_equal(report.joined.size(), channel_.size())) {
      report.outcome = Outcome::all_joined;
    } else if (!record_.get(StepRecord::loss_scale)) {  // only ranks that contribute give one
      report.outcome = Outcome::no_weight;
    } else if (auto rejection = absences_.judge(record_, mine_, parts_.schedule, step())) {
      return std::make_exception_ptr(*rejection);
    } else {
      report.outcome = Outcome::reduced;
    }
    return nullptr;
  }

  void wake_dormant_buckets() {
    const Plan& plan = parts_.schedule.plan();
    const Bits used = record_[StepRecord::used];
    const Bits late = record_[StepRecord::late];
    for (std::size_t b = 0; b < plan.size(); ++b) {
      if (!parts_.schedule[b].dormant) continue;
      bool woken = false;
      for (const Piece& piece : plan[b]) {
        woken = woken || used[piece.id];
        if (used[piece.id] && !late[piece.id] && piece.offset == 0) {
          parts_.report.late.push_back(piece.id);
        }
      }
      if (!woken) continue;
      parts_.intake.close(plan[b]);
      send(b);
    }
    sort_indices(parts_.report.late, [](ParamId a, ParamId b) { return a < b; });
  }

  bool replan() {
    Model& model = parts_.model;
    const Bits unfrozen = record_[StepRecord::unfrozen];
    const Bits used = record_[StepRecord::used];
    bool changed = record_.flags()[StepRecord::new_order];
    bool froze = false;
    for (ParamId id = 0; id < model.size(); ++id) {
      const bool frozen = !unfrozen[id] && !used[id];
      if (frozen == model[id].frozen) continue;
      model.set_frozen(id, frozen);
      if (const Storage& gradients = parts_.schedule.gradients(); !frozen && gradients.has(id)) {
        // It kept its memory while it was frozen, and the repair is going to add to that.
        channel_.device().transfer(zeroing(gradients.view(id)), channel_.stream());
      }
      changed = true;
      froze = froze || frozen;
    }
    if (!changed) return false;
    const PhaseMarker marker(channel_, trace(), {"a new plan", step()});
    if (record_.flags()[StepRecord::new_order])
      parts_.schedule.adopt_order(parts_.forecast.order());
    parts_.schedule.replan(froze && !record_.flags()[StepRecord::stable_places]);
    drift_.planned(model, parts_.schedule.order());
    return true;
  }

  void repair() {
    const PhaseMarker marker(channel_, trace(), {"the repair of late parts", step()});
    const auto sum = [&](View view) { channel_.all_reduce({&view, 1}, scales_->common); };
    const Bits late = record_[StepRecord::late];
    if (parts_.schedule.wire().traits().repairs) return repair_by_wire(late);
    for (const ParamId id : parts_.report.late) {
      if (!late[id]) continue;  // it only woke its bucket
      staging_.pass(parts_.schedule.scratch(),
                    {parts_.schedule.gradients().view(id), parts_.intake.late_source(id),
                     scales_->local, true},
                    sum);
    }
    staging_.flush(sum);
  }

  void repair_by_wire(Bits late) {
    const Plan& plan = parts_.schedule.plan();
    for (std::size_t b = 0; b < plan.size(); ++b) {
      const auto is_late = [&](const Piece& piece) { return late[piece.id]; };
      if (std::ranges::any_of(plan[b], is_late)) exchange_.run_on_late_parts(b, *scales_);
    }
  }

  void finalize() {
    const auto loss_scale = same_bits<double>(*record_.get(StepRecord::loss_scale));
    const double correction = weights_.correction(record_[StepRecord::weighted].count());
    parts_.finalizer.finish(correction / loss_scale, loss_scale != 1, record_[StepRecord::used]);
  }

  void complete_report() {
    StepReport& report = parts_.report;
    report.step = step();
    report.unused.clear();
    const Bits used = record_[StepRecord::used];
    for (ParamId id = 0; report.outcome == Outcome::reduced && id < parts_.model.size(); ++id) {
      if (!used[id] && !parts_.model[id].frozen) report.unused.push_back(id);
    }
    report.bytes_sent = channel_.take_bytes();
    report.hidden = {};
    for (std::size_t b = 0; b < report.buckets.size(); ++b) {
      const BucketReport& bucket = report.buckets[b];
      report.bytes_sent += bucket.bytes_sent;
      const Seconds head_start = parts_.declared.finish_began - bucket_began_[b];
      report.hidden += std::clamp(head_start, Seconds::zero(), bucket.time);
    }
  }

  Parts& parts_;
  Channel& channel_;
  BucketExchange exchange_;
  Staging staging_;
  Weights weights_;
  Absences absences_;
  OrderDrift drift_;
  StepRecord mine_;
  StepRecord record_;             ///< Combined.
  StepRecord previous_;           ///< Combined, of the last step that was not pinned.
  std::optional<Scales> scales_;  ///< Known from the step's first job on.
  std::vector<Clock::time_point> bucket_began_;
  int last_with_data_ = 0;
};

}  // namespace gradsync::detail
