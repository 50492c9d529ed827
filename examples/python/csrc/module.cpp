// gradsync._C: a thin binding of the libtorch adapter. src/gradsync/_C.pyi has its interface.

#include <pthread.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "membership.hpp"
#include "settings.hpp"

namespace gradsync::python {
namespace {

using Stage = AutogradReducer::Stage;

class Handle {
 public:
  explicit Handle(const py::object& setup) {
    std::vector<NamedParameter> members;
    for (auto& [name, tensor, sparse] :
         setup.attr("members").cast<std::vector<std::tuple<py::object, at::Tensor, bool>>>()) {
      members.push_back({text_of(name), std::move(tensor), sparse});
    }
    const Gpu gpu(setup.attr("gpu"), setup.attr("device").cast<at::Device>());
    Settings settings = settings_of(setup, gpu, python_);
    auto* const membership = setup.attr("membership").cast<MembershipHandle*>();
    if (membership != nullptr) membership->attach(settings, python_);
    backend::Any host = membership != nullptr
                            ? membership->with([](auto& self) { return self.reducer_backend(); })
                            : host_backend(setup.attr("group"), python_);
    reducer_ = python_->released([&] {
      return AutogradReducer::create(members, gpu.backend_over(std::move(host)),
                                     std::move(settings));
    });
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { close({}); }

  /// Peers that wait for this rank hear of the reason.
  void close(const std::string& reason) {
    std::shared_ptr<AutogradReducer> last = std::move(reducer_);
    if (getpid() != process_) {
      // A forked child has none of the threads that the destructor would wait for.
      (void)new std::shared_ptr<AutogradReducer>(std::move(last));
      return;
    }
    python_->give_up();
    const py::gil_scoped_release release;
    if (last && !reason.empty()) last->leave(reason);
    last.reset();
  }

  /// Makes way for another reducer, though the pass that has ended may keep this one a while.
  void retire() {
    if (reducer_) reducer_->set_active(false, false);
    close({});
  }

  /// Runs `work(reducer)` without the GIL.
  template <class Work>
  auto with(Work work) {
    return python_->released([&, reducer = reducer_]() mutable {
      const std::shared_ptr<AutogradReducer> held = std::move(reducer);
      if (!held) {
        throw UsageError(
            "this wrapper is closed: close() was called, its process group was destroyed, or with "
            "main_grad=True its module was wrapped again.");
      }
      return work(*held);
    });
  }

  /// Runs `work(ShardExchange&)` without the GIL.
  template <class Work>
  auto with_shards(Work work) {
    return with([&](AutogradReducer& self) { return self.exchange_shards(work); });
  }

  py::object report() {
    const auto [step, text, overlap_off] = with([](AutogradReducer& self) {
      const StepReport& last = self.report();
      return std::tuple(last, self.has_report() ? self.reducer().explain() : "",
                        self.overlap_off_because());
    });
    if (text.empty()) return py::none();
    py::list buckets;
    for (const BucketReport& bucket : step.buckets) {
      buckets.append(py::make_tuple(bucket.bytes_sent, bucket.overlapped, bucket.held_by,
                                    bucket.time.count()));
    }
    using namespace pybind11::literals;
    return py::dict("step"_a = step.step, "outcome"_a = static_cast<int>(step.outcome),
                    "total_weight"_a = step.total_weight, "unused"_a = step.unused,
                    "late"_a = step.late, "abandoned_by"_a = step.abandoned_by,
                    "joined"_a = step.joined, "bytes_sent"_a = step.bytes_sent,
                    "exposed"_a = step.exposed.count(), "hidden"_a = step.hidden.count(),
                    "waited"_a = step.waited.count(), "buckets"_a = buckets, "text"_a = text,
                    "overlap_off"_a = overlap_off);
  }

  /// Whether every rank has joined.
  bool step(Stage ending, Joined as = Joined::excluded) {
    return with([&](AutogradReducer& self) {
      return self.step_without_pass(ending, as).outcome == Outcome::all_joined;
    });
  }

 private:
  std::shared_ptr<Interpreter> python_ = std::make_shared<Interpreter>();
  std::shared_ptr<AutogradReducer> reducer_;
  pid_t process_ = getpid();
};

/// Binds a member of `AutogradReducer` whose arguments and result pybind11 can convert.
template <class Result, class... Arguments>
auto method(Result (AutogradReducer::*member)(Arguments...)) {
  return [member](Handle& handle, Arguments... arguments) {
    return handle.with([&](AutogradReducer& self) { return (self.*member)(arguments...); });
  };
}

void bind(py::module_& module) {
#ifdef GRADSYNC_WITH_CUDA
  module.attr("with_cuda") = true;
  module.attr("nccl_backend") = reinterpret_cast<std::uintptr_t>(&gradsync_nccl_backend);
#else
  module.attr("with_cuda") = false;
#endif
  Handlers::load();
  (void)pthread_atfork(nullptr, nullptr, &Handlers::after_fork);
  module.def("in_backward", &in_backward);
  module.def("pass_is_partial", &pass_is_partial);
  module.def("hash_of", [](const at::Tensor& tensor) {
    const py::gil_scoped_release release;
    const bool has_gaps = !tensor.is_non_overlapping_and_dense();
    return ParameterShares::hash(has_gaps ? tensor.contiguous() : tensor);
  });
  bind_membership(module);
  py::class_<Handle>(module, "Handle")
      .def(py::init<const py::object&>())
      .def("close", &Handle::close)
      .def("retire", &Handle::retire)
      .def("report", &Handle::report)
      .def("prepare", method(&AutogradReducer::prepare))
      .def("before_forward", method(&AutogradReducer::before_forward))
      .def("join_pass", method(&AutogradReducer::join_pass))
      .def("passes", method(&AutogradReducer::passes))
      .def("has_live_forward", method(&AutogradReducer::has_live_forward))
      .def("serve_broadcast", method(&AutogradReducer::serve_broadcast))
      .def("check_replicas", method(&AutogradReducer::check_replicas))
      .def("checks_replicas", method(&AutogradReducer::checks_replicas))
      .def("has_local_gradients", method(&AutogradReducer::has_local_gradients))
      .def("stop_checking_replicas", method(&AutogradReducer::stop_checking_replicas))
      .def("after_optimizer_step", method(&AutogradReducer::after_optimizer_step))
      .def("set_active", method(&AutogradReducer::set_active))
      .def("before_optimizer_step",
           [](Handle& handle, int gradients, bool leaves_local, std::uint64_t coverage) {
             return handle.with([&](AutogradReducer& self) {
               return self.before_optimizer_step(static_cast<AutogradReducer::Gradients>(gradients),
                                                 leaves_local, coverage);
             });
           })
      .def("forward_broadcast",
           [](Handle& handle) {
             return handle.with([](AutogradReducer& self) {
               const ForwardBroadcast& broadcast = self.forward_broadcast();
               return std::pair(static_cast<int>(broadcast.state()), broadcast.count());
             });
           })
      .def("set_reducing", method(&AutogradReducer::set_reducing))
      .def("set_weight", method(&AutogradReducer::set_weight))
      .def("clear", method(&AutogradReducer::clear))
      .def("clear_main_grad", method(&AutogradReducer::clear_main_grad))
      .def("main_grad", method(&AutogradReducer::main_grad))
      .def("inherit_main_grad", method(&AutogradReducer::inherit_main_grad))
      .def("last_rank_with_data", method(&AutogradReducer::last_rank_with_data))
      .def("has_graph",
           [](Handle& handle) {
             return handle.with([](AutogradReducer& self) { return self.has_graph(); });
           })
      .def("has_unreduced_pass", method(&AutogradReducer::has_unreduced_pass))
      .def("save_replicated",
           [](Handle& handle, std::uint64_t step) {
             return bytes_of(
                 handle.with([&](AutogradReducer& self) { return self.save_replicated(step); }));
           })
      .def("take_over",
           [](Handle& handle, const py::bytes& saved) {
             const std::vector<std::byte> bytes = vector_of(saved);
             handle.with([&](AutogradReducer& self) { self.take_over(bytes); });
           })
      .def("take_shards", method(&AutogradReducer::take_shards))
      .def("start_gather",
           [](Handle& handle, const std::vector<ShardedTensor>& tensors) {
             handle.with_shards([&](ShardExchange& shards) { shards.start_gather(tensors); });
           })
      .def("finish_gather",
           [](Handle& handle) {
             handle.with_shards([](ShardExchange& shards) { shards.finish_gather(); });
           })
      .def("combine_bits",
           [](Handle& handle, const std::vector<std::uint64_t>& words) {
             return handle.with_shards(
                 [&](ShardExchange& shards) { return shards.combine_bits(words); });
           })
      .def("squared_norm",
           [](Handle& handle, const std::vector<at::Tensor>& tensors) {
             return handle.with_shards(
                 [&](ShardExchange& shards) { return shards.squared_norm(tensors); });
           })
      .def("joined",
           [](Handle& handle) {
             return handle.with(
                 [](AutogradReducer& self) { return self.reducer().report().joined; });
           })
      .def("take_part", [](Handle& handle) { handle.step(Stage::finish); })
      .def("abandon", [](Handle& handle) { handle.step(Stage::abandon); })
      .def("step_joined",
           [](Handle& handle, bool as_zeros) {
             return handle.step(Stage::join, as_zeros ? Joined::zeros : Joined::excluded);
           })
      .def("positions",
           [](Handle& handle) {
             return handle.with([](AutogradReducer& self) { return self.positions(); });
           })
      .def("note_forward",
           [](Handle& handle, bool reduces, const std::vector<at::Tensor>& outputs) {
             handle.with([&](AutogradReducer& self) { self.note_forward(reduces, outputs); });
           })
      .def("broadcast",
           [](Handle& handle, const py::object& state, int root) {
             const std::vector<NamedTensor> tensors = named_tensors(state);
             handle.with([&](AutogradReducer& self) { self.broadcast(tensors, root); });
           })
      .def("track",
           [](Handle& handle, const py::object& state) {
             const std::vector<NamedTensor> tensors = named_tensors(state);
             handle.with([&](AutogradReducer& self) { self.track(tensors); });
           })
      .def("rebase", [](Handle& handle, const py::object& state) {
        const std::vector<NamedTensor> tensors = named_tensors(state);
        handle.with([&](AutogradReducer& self) { self.rebase(tensors); });
      });
}

}  // namespace
}  // namespace gradsync::python

PYBIND11_MODULE(_C, module) { gradsync::python::bind(module); }
