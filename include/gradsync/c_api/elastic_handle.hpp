#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <utility>

#include "gradsync/c_api/elastic_settings.hpp"
#include "gradsync/c_api/reducer_handle.hpp"

/// What `Elastic` is in C++. It keeps the handle of its reducer in step with each new one.
struct gradsync_elastic {
 public:
  gradsync_elastic(gradsync::ElasticGroup group, const gradsync_model& model,
                   const gradsync_options& given, const gradsync_elastic_options& elastic) {
    using namespace gradsync;
    using namespace gradsync::detail::c;
    group.rank = elastic.rank;
    group.restarted = elastic.restarted != 0;
    const Options options = options_of(given, model);
    ElasticOptions settings = elastic_options_of(elastic, model);
    settings.on_change = [this, elastic](const MembershipChange& change) {
      change_ = change;
      const gradsync_membership shown = membership();
      if (elastic.on_change != nullptr) elastic.on_change(elastic.context, &shown);
    };
    const Memory memory = elastic.nccl != nullptr ? Memory::cuda : Memory::host;
    job_.emplace(model.parameters(memory, precision_of(given)), std::move(group),
                 std::move(settings), options, recipe_of(given, model));
    reducer_.emplace(&job_->reducer(), options.trace);
  }
  gradsync_elastic(const gradsync_elastic&) = delete;
  gradsync_elastic& operator=(const gradsync_elastic&) = delete;

  [[nodiscard]] gradsync_reducer& reducer() noexcept { return *reducer_; }

  [[nodiscard]] gradsync_membership membership() const noexcept {
    return {sizeof(gradsync_membership), change_.generation,    change_.step,
            change_.ranks.data(),        change_.ranks.size(),  change_.lost.data(),
            change_.lost.size(),         change_.joined.data(), change_.joined.size()};
  }

  std::uint64_t begin_step(gradsync::Stream stream) {
    const ReplacementWatch watch(*this);
    job_->begin_step(stream);
    return job_->membership().steps();
  }

  bool finish(gradsync::Stream stream) {
    const ReplacementWatch watch(*this);
    bool has_gradients = false;
    reducer_->complete_step([&] { has_gradients = job_->end_step(false, stream); });
    return has_gradients;
  }

  void abandon(gradsync::Stream stream) {
    const ReplacementWatch watch(*this);
    reducer_->complete_step([&] { (void)job_->end_step(true, stream); });
  }

  std::uint64_t tag = gradsync::detail::c::kind_of(this).tag;

 private:
  /// The reducer is replaced in a change of membership, and by a failed one when the job stops.
  class ReplacementWatch {
   public:
    explicit ReplacementWatch(gradsync_elastic& owner) noexcept
        : owner_(owner), generation_(owner.change_.generation) {}
    ReplacementWatch(const ReplacementWatch&) = delete;
    ReplacementWatch& operator=(const ReplacementWatch&) = delete;

    ~ReplacementWatch() {
      gradsync_reducer& handle = owner_.reducer();
      const bool stopped = std::uncaught_exceptions() > exceptions_ &&
                           gradsync::AdapterAccess(handle.reducer).channel().failed();
      if (stopped || owner_.change_.generation != generation_) handle.note_replacement();
    }

   private:
    gradsync_elastic& owner_;
    std::uint64_t generation_;
    int exceptions_ = std::uncaught_exceptions();
  };

  gradsync::MembershipChange change_;
  std::optional<gradsync::detail::elastic::ElasticCore> job_;
  std::optional<gradsync_reducer> reducer_;
};
