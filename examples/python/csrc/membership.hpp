#pragma once

// The binding of a rank's membership, for gradsync/torch/_elastic. The caller holds the GIL.

#include <ATen/ops/empty.h>
#include <pybind11/chrono.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "front_end.hpp"
#include "gradsync/adapters/torch/detail/settings.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/elastic/c10d.hpp"
#include "gradsync/elastic/detail/membership.hpp"
#include "gradsync/elastic/detail/state_transfer.hpp"

namespace gradsync::python {

inline py::bytes bytes_of(const std::vector<std::byte>& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline std::vector<std::byte> vector_of(const py::bytes& bytes) {
  const std::string_view text = bytes;
  const auto view = std::as_bytes(std::span(text));
  return {view.begin(), view.end()};
}

class MembershipHandle {
 public:
  using Membership = detail::elastic::Membership;

  /// `place` is the `Place` of _elastic/place.py, and each fact a text and a parameter's name.
  MembershipHandle(const py::object& place, int min_ranks, double deadline,
                   const std::vector<std::pair<py::object, py::object>>& described) {
    std::optional<backend::SharedMemoryOptions> shared_memory;
    if (place.attr("shared_memory").cast<bool>())
      shared_memory = {place.attr("host").cast<std::string>()};
    const auto connect = [python = python_, call = share(place.attr("connect"))](
                             const backend::C10d::Store& store, int rank, int size,
                             std::chrono::milliseconds timeout) {
      return call_with_errors(
          *python, [&] { return retained<c10d::Backend>((*call)(store, rank, size, timeout)); });
    };
    std::vector<detail::elastic::Fact> facts;
    facts.reserve(described.size());
    for (const auto& [text, name] : described) facts.push_back({text_of(text), text_of(name)});
    ElasticGroup group =
        elastic_c10d(retained<c10d::Store>(place.attr("store")), place.attr("rank").cast<int>(),
                     place.attr("size").cast<int>(), connect,
                     place.attr("address").cast<std::string>(), shared_memory);
    group.restarted = place.attr("restarted").cast<bool>();
    const WaitOptions wait{.deadline = Seconds(deadline),
                           .interrupted = [python = python_] { return python->interrupted(); }};
    membership_ =
        python_->released([&] { return Membership::create(group, min_ranks, wait, facts); });
  }
  MembershipHandle(const MembershipHandle&) = delete;
  MembershipHandle& operator=(const MembershipHandle&) = delete;
  ~MembershipHandle() {
    const py::gil_scoped_release release;
    membership_.reset();
  }

  /// Runs `work(membership)` without the GIL.
  template <class Work>
  auto with(Work work) {
    return python_->released([&] { return work(*membership_); });
  }

  /// Makes a reducer one of this membership's. `python` is the reducer's.
  void attach(Settings& settings, const std::shared_ptr<Interpreter>& python) const {
    settings.options.wait =
        detail::elastic::Numbering(membership_->ranks()).logging(settings.options.wait);
    settings.options.wait.interrupted = [python, membership = membership_] {
      return python->interrupted() || membership->is_disturbed();
    };
    settings.front_end.agree_on_step = [python, own = python_, membership = membership_](
                                           const std::exception_ptr& failure,
                                           std::exception_ptr& verdict) {
      if (failure && python->has_exception()) {
        membership->leave(false);
        std::rethrow_exception(failure);
      }
      try {
        return membership->end_step(failure, verdict);
      } catch (const Error&) {
        return python->call([&]() -> bool { own->raise(); });
      }
    };
  }

  /// `build` gets the fields of a `Setup`. Returns those of a `MembershipChange`, or None.
  py::object set_up(const py::function& build) {
    const auto change = with([&](Membership& self) {
      return self.set_up([&](const detail::elastic::Setup& setup) {
        setup_ = setup;
        call_with_errors(*python_, [&] {
          build(setup.source, setup.is_source, setup.has_founders, setup.has_newcomers,
                setup.is_newcomer);
        });
      });
    });
    if (!change) return py::none();
    return py::make_tuple(change->generation, change->step, change->ranks, change->lost,
                          change->joined);
  }

  // In `build`. See `StateTransfer`. Tensors are contiguous bytes on the CPU, here and below.

  py::bytes share_bytes(const py::bytes& own) {
    std::vector<std::byte> bytes = vector_of(own);
    return bytes_of(with([&](Membership& self) {
      return detail::elastic::StateTransfer(self.channel(), setup_).share(std::move(bytes));
    }));
  }

  void copy(const std::optional<at::Tensor>& tensor, std::size_t bytes) {
    with([&](Membership& self) {
      detail::elastic::StateTransfer(self.channel(), setup_)
          .copy({tensor ? tensor->data_ptr() : nullptr, bytes, DType::u8});
    });
  }

  // The user's collectives. `call` says which one it is.

  /// The ranks that took part, and a row for each.
  std::pair<std::vector<int>, at::Tensor> gather(const at::Tensor& own, const std::string& call) {
    std::pair<std::vector<int>, at::Tensor> result;
    collective(call, [&](Membership& self, detail::Channel& channel) {
      result = {self.ranks(), at::empty({channel.size(), own.numel()}, own.options())};
      result.second[channel.rank()].copy_(own);
      std::vector<std::size_t> bounds;
      for (int rank = 0; rank <= channel.size(); ++rank)
        bounds.push_back(static_cast<std::size_t>(rank * own.numel()));
      if (own.numel() > 0) channel.all_gather(bytes_in(result.second), bounds);
    });
    return result;
  }

  /// The ranks that took part, and the root's tensor if it is one of them.
  std::pair<std::vector<int>, std::optional<at::Tensor>> broadcast(const at::Tensor& own, int root,
                                                                   const std::string& call) {
    std::vector<int> ranks;
    std::optional<at::Tensor> result;
    collective(call, [&](Membership& self, detail::Channel& channel) {
      ranks = self.ranks();
      const auto index = static_cast<int>(std::ranges::find(ranks, root) - ranks.begin());
      result = index == channel.size() ? std::nullopt : std::optional(own.clone());
      if (result && own.numel() > 0) channel.broadcast(bytes_in(*result), index);
    });
    return {ranks, result};
  }

 private:
  static View bytes_in(const at::Tensor& tensor) {
    return {tensor.data_ptr(), tensor.nbytes(), DType::u8};
  }

  template <class Work>
  void collective(const std::string& call, Work work) {
    with([&](Membership& self) {
      self.collective([&](detail::Channel& channel) {
        if (!detail::all_agree(channel, detail::Hash().add(call).value())) {
          channel.fail_together(MismatchError(detail::cat(
              "this rank called ", call, " on the wrapper's process_group, ",
              "but not all ranks did. All must make the same calls in the same order.")));
        }
        work(self, channel);
      });
    });
  }

  /// Like `Interpreter::call`, but gradsync's own errors keep their types, by which the membership
  /// tells a lost rank from a mistake.
  template <class Work>
  static auto call_with_errors(Interpreter& python, Work work) -> decltype(work()) {
    return python.call([&] {
      try {
        return work();
      } catch (py::error_already_set& error) {
        throw_as<PeerError>(error, "PeerError");
        throw_as<TimeoutError>(error, "DeadlineError");
        throw_as<BackendError>(error, "BackendError");
        throw_as<AbortedError>(error, "AbortedError");
        throw_as<MismatchError>(error, "MismatchError");
        throw_as<ResourceError>(error, "ResourceError");
        python.give_up();
        throw;
      }
    });
  }

  template <class Type>
  static void throw_as(const py::error_already_set& error, const char* name) {
    if (!error.matches(py::module_::import("gradsync.errors").attr(name))) return;
    const py::object& value = error.value();
    ErrorContext context{.ranks = value.attr("ranks").cast<std::vector<int>>()};
    for (const py::handle one : value.attr("parameters"))
      context.parameters.push_back(text_of(one));
    throw Type(text_of(py::str(value)), std::move(context));
  }

  std::shared_ptr<Interpreter> python_ = std::make_shared<Interpreter>();
  std::shared_ptr<Membership> membership_;
  detail::elastic::Setup setup_;
};

inline void bind_membership(py::module_& module) {
  using Membership = MembershipHandle::Membership;
  module.def("renumber", [](const std::string& text, std::vector<int> ranks) {
    return detail::elastic::Numbering(std::move(ranks)).text(text);
  });
  py::class_<MembershipHandle> type(module, "Membership");
  const auto query = [&](const char* name, auto member) {
    type.def(name, [member](MembershipHandle& handle) {
      return handle.with([&](Membership& self) { return (self.*member)(); });
    });
  };
  const auto command = [&](const char* name, auto member) {
    type.def(name, [member](MembershipHandle& handle, bool flag) {
      handle.with([&](Membership& self) { (self.*member)(flag); });
    });
  };
  type.def(py::init<const py::object&, int, double,
                    const std::vector<std::pair<py::object, py::object>>&>())
      .def("set_up", &MembershipHandle::set_up)
      .def("share", &MembershipHandle::share_bytes)
      .def("copy", &MembershipHandle::copy)
      .def("gather", &MembershipHandle::gather)
      .def("broadcast", &MembershipHandle::broadcast);
  command("enter", &Membership::enter);
  command("close", &Membership::close);
  query("admit", &Membership::admit);
  query("throw_if_ended", &Membership::throw_if_ended);
  query("stop_if_a_lost_rank_finished", &Membership::stop_if_a_lost_rank_finished);
  query("is_newcomer", &Membership::is_newcomer);
  query("has_applicant", &Membership::has_applicant);
  query("owes_set_up", &Membership::owes_set_up);
  query("steps", &Membership::steps);
  query("generation", &Membership::generation);
  query("ranks", &Membership::ranks);
}

}  // namespace gradsync::python
