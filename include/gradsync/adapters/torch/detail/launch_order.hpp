#pragma once

// Launches buckets in backward, in an order among other collectives that is the same on every rank.
// Two NCCL communicators need that, and so does a communication hook on the user's process group.
//
// The ranks agree on each bucket's point: how many of backward's other collectives come before it.
// A bucket is launched after that many, and before the next one even if it is incomplete. Gradients
// that miss their bucket are reduced at the end of the step.
//
// If a pass has several reducers, the one that was made first leads and the others follow: they
// count the leader's buckets among the other collectives.

#include <c10/core/Device.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/adapter_access.hpp"
#include "gradsync/adapters/torch/detail/launch_points.hpp"
#include "gradsync/adapters/torch/detail/overlap_reasons.hpp"
#include "gradsync/adapters/torch/detail/whole_buckets.hpp"
#include "gradsync/detail/comm/agreement.hpp"

namespace gradsync::detail::autograd {

class LaunchOrder {
 public:
  /// While one exists, this thread's collectives are gradsync's own, and are not counted.
  class OwnCollectives {
   public:
    OwnCollectives() noexcept { ++depth_; }
    OwnCollectives(const OwnCollectives&) = delete;
    OwnCollectives& operator=(const OwnCollectives&) = delete;
    ~OwnCollectives() { --depth_; }
    static bool active() noexcept { return depth_ > 0; }

   private:
    static inline thread_local int depth_ = 0;
  };

  /// `age` orders this process's reducers, oldest first. `ranks` ascend, in the job's numbering.
  /// `whole` may be null.
  LaunchOrder(ReducerBase& reducer, at::Device device, std::uint64_t age, std::vector<int> ranks,
              bool overlap, WholeBuckets* whole)
      : reducer_(reducer),
        access_(reducer),
        gpu_(device.is_cpu() ? nullptr : Gpus::instance().group_of(device.index())),
        age_(age),
        ranks_(std::move(ranks)),
        points_{LaunchPoints(reducer.parameters().size()),
                LaunchPoints(reducer.parameters().size())},
        whole_(whole),
        wanted_(overlap) {
    for (const Parameter& parameter : reducer.parameters()) model_.add(parameter.name);
  }
  LaunchOrder(const LaunchOrder&) = delete;
  LaunchOrder& operator=(const LaunchOrder&) = delete;
  ~LaunchOrder() { leave(); }

  /// Call it in backward, before a collective of these `ranks`.
  static void before_collective(std::span<const int> ranks) {
    std::vector<std::shared_ptr<Group>> groups = Gpus::instance().all();
    groups.push_back(group_of_this_thread());
    for (const auto& group : groups) {
      const std::scoped_lock lock(group->mutex);
      for (LaunchOrder* member : group->members) {
        const bool has_all_our_ranks = std::ranges::includes(ranks, member->ranks_);
        member->flags_ |= has_all_our_ranks ? ran_collectives : 0U;
        member->flush_before_collective(has_all_our_ranks);
      }
    }
  }

  /// A step begins, with a backward pass or in place of one.
  void begin_step(bool has_pass) {
    leave();
    role_ = Role::undecided;
    now_ = {};
    coming_.assign(reducer_.parameters().size(), false);
    flags_ = (has_pass ? 0U : had_no_pass) | (wanted_ ? 0U : overlap_not_wanted);
    in_backward_ = has_pass;
    followers_agreed_ = held_back_ = false;
    waits_because_ = nullptr;
    written_during_launch_.reset();
    // All backward passes on a GPU share a thread of autograd's. On the CPU each has its caller's.
    group_ = gpu_ ? gpu_ : group_of_this_thread();
    const std::scoped_lock lock(group_->mutex);
    auto& members = group_->members;
    members.insert(std::ranges::upper_bound(members, age_, {}, &LaunchOrder::age_), this);
  }

  /// Keeps the parameter's bucket from counting as ready until the parameter has got a gradient.
  void note_coming(ParamId id) { coming_[id] = true; }

  /// A parameter has got a gradient. Launches the buckets that are ready, and whose point has come.
  void note_arrival(ParamId id) {
    const std::scoped_lock lock(group_->mutex);
    coming_[id] = false;
    choose_roles();
    if (role_ == Role::waiting) return;
    points().note_arrival(id, now_);
    launch_up_to(now_, /*only_if_ready=*/true);
  }

  /// A kernel may write to the parameter's gradient until the pass ends.
  void note_open_to_the_end(ParamId id) {
    const std::scoped_lock lock(group_->mutex);
    if (role_ == Role::leading || role_ == Role::following) points().note_arrival(id, Point::end());
  }

  /// Returns a parameter that was being written when its bucket had to leave, if there was one.
  std::optional<ParamId> end_pass() {
    const std::scoped_lock lock(group_->mutex);
    in_backward_ = false;
    return written_during_launch_;
  }

  /// Call it before the reducer's `start_finish`. Returns flags for the step record.
  std::uint32_t before_finish() {
    const std::shared_ptr<Group> group = group_;
    const std::scoped_lock lock(group->mutex);
    choose_roles();
    agree_on_no_followers();
    if (!followers().empty()) {
      while (const auto bucket = access_.next_bucket(/*only_if_ready=*/false)) launch_next(*bucket);
      flush_followers();  // for the repair, and whatever else ends the step
    }
    if (role_ != Role::waiting && (flags_ & had_no_pass) == 0) {
      if (role_ == Role::following && !points().known()) waits_because_ = no_overlap::learning;
      if (written_during_launch_) points().never_earlier(*written_during_launch_);
      const Flag flag = role_ == Role::leading ? new_points_to_lead : new_points_to_follow;
      if (points().end_pass(reducer_.plan())) flags_ |= flag;
    }
    leave();
    return flags_;
  }

  /// Collective: takes the ranks' flags. Returns why this step's buckets waited, or null.
  const char* after_step(const StepReport& report, std::uint32_t flags) {
    const char* reason = off_because_ ? off_because_ : waits_because_;
    if (reason == nullptr && held_back_ && points().known() &&
        std::ranges::none_of(report.buckets, &BucketReport::overlapped)) {
      reason = points().uneven() ? no_overlap::uneven : no_overlap::fewer_collectives;
    }
    leads_others_ = leads_others_ || (flags & has_followers) != 0;
    if ((flags & ran_collectives) != 0 && (flags & had_no_pass) != 0)
      off_because_ = no_overlap::no_pass;
    if ((flags & older_joined_mid_pass) != 0) off_because_ = no_overlap::nested;
    if ((flags & overlap_not_wanted) != 0) return off_because_ = no_overlap::unwanted;
    if (off_because_) return reason;
    access_.channel().label({"the order of the buckets", report.step});
    for (const Flag flag : {new_points_to_lead, new_points_to_follow}) {
      LaunchPoints& points = points_[flag == new_points_to_lead ? 0 : 1];
      if (report.replanned) points.replan(reducer_.plan());
      if ((flags & flag) != 0 || (report.replanned && points.known())) {
        points.agree(access_.channel(), reducer_.plan());
      }
    }
    return reason;
  }

  /// Stops taking part in the pass, also after a failure.
  void leave() noexcept {
    if (const std::shared_ptr<Group> group = std::exchange(group_, nullptr)) {
      const std::scoped_lock lock(group->mutex);
      std::erase(group->members, this);
    }
  }

 private:
  enum class Role : std::uint8_t {
    undecided,
    leading,    ///< It is the oldest in the pass.
    following,  ///< Its buckets go between those of older reducers.
    waiting,    ///< Its buckets wait until the older reducers have ended their steps.
  };

  enum Flag : std::uint32_t {
    overlap_not_wanted = 1U << 0U,
    had_no_pass = 1U << 1U,
    ran_collectives = 1U << 2U,
    has_followers = 1U << 3U,
    older_joined_mid_pass = 1U << 4U,
    new_points_to_lead = 1U << 5U,
    new_points_to_follow = 1U << 6U,
  };

  /// The reducers that are in a step together, oldest first. The lock guards all their state.
  struct Group {
    std::recursive_mutex mutex;
    std::vector<LaunchOrder*> members;
  };

  class Gpus {
   public:
    static Gpus& instance() {
      static auto* const one = new Gpus();  // autograd's threads may outlive static objects
      return *one;
    }
    std::shared_ptr<Group> group_of(int device) {
      const std::scoped_lock lock(mutex_);
      return groups_.try_emplace(device, std::make_shared<Group>()).first->second;
    }
    std::vector<std::shared_ptr<Group>> all() {
      const std::scoped_lock lock(mutex_);
      std::vector<std::shared_ptr<Group>> result;
      result.reserve(groups_.size() + 1);
      for (const auto& [device, group] : groups_) result.push_back(group);
      return result;
    }

   private:
    std::mutex mutex_;
    std::map<int, std::shared_ptr<Group>> groups_;
  };

  static const std::shared_ptr<Group>& group_of_this_thread() {
    thread_local const auto group = std::make_shared<Group>();
    return group;
  }

  /// One reducer may lead in some steps and follow in others, as a GAN's discriminator does.
  LaunchPoints& points() noexcept { return points_[role_ == Role::leading ? 0 : 1]; }

  [[nodiscard]] std::span<LaunchOrder* const> followers() const noexcept {
    return {std::ranges::find(group_->members, this) + 1, group_->members.end()};
  }

  /// By the first launch, the pass has begun for every reducer that its graph shows.
  void choose_roles() {
    if (role_ != Role::undecided) return;
    if (LaunchOrder* const oldest = group_->members.front(); oldest != this) {
      oldest->choose_roles();
      if (role_ == Role::undecided) defer(no_overlap::nested);
      return;
    }
    role_ = Role::leading;
    Hash pass;
    for (LaunchOrder* follower : followers()) {
      if (follower->role_ != Role::undecided) follower->flush_and_defer();
      if (follower->role_ == Role::undecided) pass.add(follower->model_.value());
    }
    const bool same_pass = leads_others_ && agree_on_followers(pass.value());
    for (LaunchOrder* follower : followers()) {
      if (follower->role_ != Role::undecided) continue;
      flags_ |= has_followers;
      if (!std::ranges::includes(ranks_, follower->ranks_)) {
        follower->defer(no_overlap::other_ranks);
      } else if (same_pass) {
        follower->role_ = Role::following;
      } else {
        follower->defer(leads_others_ ? no_overlap::other_wrappers : no_overlap::learning);
      }
    }
  }

  void defer(const char* reason) noexcept {
    role_ = Role::waiting;
    waits_because_ = reason;
  }

  /// For when an older reducer joins the pass after this one has begun to launch. Launches every
  /// bucket that some rank may have launched by now, and keeps the rest for the end of the step.
  void flush_and_defer() {
    if (role_ == Role::waiting) return;
    ignoring_failure([&] {
      launch_up_to(Point(Point::end().value() - 1), /*only_if_ready=*/false);
      access_.await_launched();
    });
    flags_ |= older_joined_mid_pass;
    defer(no_overlap::nested);
  }

  /// Collective: whether every rank has the same followers, given as a hash, in this pass. A rank
  /// that calls `take_part` on each reducer in turn has none. Once a reducer has had a follower on
  /// any rank, it makes this call once in every step.
  bool agree_on_followers(std::uint64_t followers) {
    followers_agreed_ = true;
    access_.channel().label({"the order of the wrappers"});
    return all_agree(access_.channel(), followers);
  }

  void agree_on_no_followers() {
    if (leads_others_ && !followers_agreed_) (void)agree_on_followers(Hash().value());
  }

  void launch_up_to(Point last, bool only_if_ready) {
    while (const std::optional<std::size_t> bucket = access_.next_bucket(only_if_ready)) {
      if (off_because_ || points()[*bucket] > last) {
        held_back_ = held_back_ || only_if_ready;
        break;
      }
      if (only_if_ready && expects_more(reducer_.plan()[*bucket])) break;
      launch_next(*bucket);
    }
  }

  [[nodiscard]] bool expects_more(const Bucket& bucket) const {
    if (whole_ != nullptr) return !whole_->complete(bucket);
    return std::ranges::any_of(bucket, [&](const Piece& piece) { return coming_[piece.id]; });
  }

  void launch_next(std::size_t bucket) {
    agree_on_no_followers();
    flush_followers();
    if (whole_ != nullptr) whole_->note_launch(reducer_.plan()[bucket]);
    if (const std::optional<ParamId> open = access_.launch_next(in_backward_))
      written_during_launch_ = open;
    // On the CPU each reducer's hook runs on a thread of its own.
    if (!followers().empty()) access_.await_launched();
  }

  void flush_followers() {
    for (LaunchOrder* follower : followers())
      follower->flush_before_collective(std::ranges::includes(ranks_, follower->ranks_));
  }

  /// Launches the buckets whose point lies before another collective, and then counts that one.
  void flush_before_collective(bool has_all_our_ranks) {
    ignoring_failure([&] {
      choose_roles();
      if (role_ == Role::waiting) return;
      launch_up_to(now_.before(has_all_our_ranks), /*only_if_ready=*/false);
      if (has_all_our_ranks) access_.await_launched();
    });
    now_ = now_.after(has_all_our_ranks);
  }

  template <class Work>
  static void ignoring_failure(Work work) {
    try {
      work();
    } catch (const Error&) {  // the reducer has failed, and throws this from its own next call
    }
  }

  const ReducerBase& reducer_;
  AdapterAccess access_;
  std::shared_ptr<Group> gpu_;
  std::uint64_t age_;
  std::vector<int> ranks_;
  Hash model_;
  std::array<LaunchPoints, 2> points_;
  WholeBuckets* whole_;
  bool wanted_;
  bool leads_others_ = false;
  const char* off_because_ = nullptr;

  // Of the step
  std::shared_ptr<Group> group_;
  Role role_ = Role::undecided;
  Point now_;
  std::vector<bool> coming_;
  std::uint32_t flags_ = 0;
  bool in_backward_ = false;
  bool followers_agreed_ = false;
  bool held_back_ = false;  ///< A bucket was ready before its point.
  const char* waits_because_ = nullptr;
  std::optional<ParamId> written_during_launch_;
};

}  // namespace gradsync::detail::autograd
