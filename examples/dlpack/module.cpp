// gradsync_dlpack: the reducer for any host array that has `__dlpack__`.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <gradsync/gradsync.hpp>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "capsules.hpp"
#ifdef WITH_MPI
#include <gradsync/backend/mpi.hpp>
#include <gradsync/backend/shared_memory.hpp>
#endif

namespace {

namespace gs = gradsync;
namespace nb = nanobind;
using namespace nb::literals;

/// One rank's end of a channel, until a reducer takes it.
struct Backend {
  explicit Backend(gs::backend::Any end)
      : rank(end.rank()), size(end.size()), unused(std::move(end)) {}

  gs::backend::Any take() {
    if (!unused) throw gs::UsageError("this backend is in use. Give each reducer one of its own.");
    return *std::exchange(unused, std::nullopt);
  }

  int rank;
  int size;
  std::optional<gs::backend::Any> unused;
};

nb::list threads(int ranks) {
  nb::list ends;
  for (auto& end : gs::backend::Threads::group(ranks)) ends.append(Backend(std::move(end)));
  return ends;
}

Backend mpi() {
#ifdef WITH_MPI
  static const gs::backend::MpiSession session;  // ends after the interpreter has
  return Backend(gs::backend::SharedMemory(gs::backend::Mpi()));
#else
  throw gs::UsageError("this module was built without MPI. Install it, and build again.");
#endif
}

struct Report {
  std::uint64_t step = 0;
  std::vector<std::string> unused{};
  std::vector<std::string> late{};
  std::vector<bool> overlapped{};
  std::size_t bytes_sent = 0;
};

/// A reducer whose parameters go by name. It lets go of the GIL wherever it may wait or copy.
class Reducer {
 public:
  Reducer(const nb::dict& parameters, Backend& backend, bool main_grad, std::size_t bucket_bytes,
          double deadline) {
    for (const auto [key, array] : parameters) {
      if (!nb::isinstance<nb::str>(key)) throw nb::type_error("a parameter's name must be a str.");
      const std::string& name = names_.emplace_back(nb::cast<std::string>(key));
      ids_[name] = capsules::visit(values_.emplace_back(capsules::borrow(array, name)),
                                   [&](const auto& tensor) { return model_.append(name, tensor); });
    }
    gs::backend::Any end = backend.take();
    const nb::gil_scoped_release unlocked;
    reducer_.emplace(
        model_, std::move(end), gs::Options{.wait = {.deadline = gs::Seconds(deadline)}},
        gs::bucketing::ByArrival{.cap_bytes = bucket_bytes},
        main_grad ? gs::precision::Any(gs::precision::MainGrad<>{}) : gs::precision::Any());
  }

  gs::ReducerBase& base() { return *reducer_; }

  [[nodiscard]] gs::ParamId id_of(const std::string& name) const {
    const auto found = ids_.find(name);
    if (found == ids_.end()) throw gs::UsageError("there is no parameter '" + name + "'.");
    return found->second;
  }

  void add(const std::string& name, nb::handle gradient) {
    const gs::ParamId id = id_of(name);
    capsules::visit(capsules::borrow(gradient, name), [&](const auto& tensor) {
      const nb::gil_scoped_release unlocked;
      model_.add(*reducer_, id, tensor);
    });
  }

  Report finish() {
    const gs::StepReport& step = reducer_->finish();
    Report report{.step = step.step, .bytes_sent = step.bytes_sent};
    for (const gs::ParamId id : step.unused) report.unused.push_back(names_[id]);
    for (const gs::ParamId id : step.late) report.late.push_back(names_[id]);
    for (const auto& bucket : step.buckets) report.overlapped.push_back(bucket.overlapped);
    return report;
  }

  template <class Managed>
  [[nodiscard]] nb::object capsule(gs::ParamId id) const {
    auto* tensor = model_.gradient<Managed>(*reducer_, id);
    if (tensor == nullptr)
      throw gs::UsageError("the gradient of '" + names_[id] + "' was cleared.");
    return capsules::lend(tensor);
  }

 private:
  std::vector<nb::object> values_;
  std::vector<std::string> names_;
  std::map<std::string, gs::ParamId> ids_;
  gs::DlpackModel model_;
  std::optional<gs::Reducer<gs::bucketing::ByArrival, gs::precision::Any, gs::unused::KeepAbsent,
                            gs::backend::Any>>
      reducer_;
};

/// A reduced gradient, for any framework's `from_dlpack`.
struct Gradient {
  using Pair = std::optional<std::pair<int, int>>;
  static constexpr std::pair<int, int> device{kDLCPU, 0};

  [[nodiscard]] nb::object dlpack(nb::handle /*stream*/, Pair max_version, Pair dl_device,
                                  std::optional<bool> copy) const {
    if (copy.value_or(false) || dl_device.value_or(device) != device) {
      throw nb::buffer_error("a gradient is only lent, on the host. Import it, and then copy it.");
    }
    const Reducer& owner = nb::cast<const Reducer&>(reducer);
    if (max_version && max_version->first >= 1) return owner.capsule<DLManagedTensorVersioned>(id);
    return owner.capsule<DLManagedTensor>(id);
  }

  nb::object reducer;
  gs::ParamId id;
};

void bind_errors(nb::module_& module) {
  const nb::exception<gs::Error> base(module, "Error", PyExc_RuntimeError);
  const nb::exception<gs::UsageError> usage(module, "UsageError", base);
  const nb::exception<gs::MismatchError> mismatch(module, "MismatchError", base);
  const nb::exception<gs::DriftError> drift(module, "DriftError", base);
  const nb::exception<gs::TimeoutError> timeout(module, "TimeoutError", base);
  const nb::exception<gs::PeerError> peer(module, "PeerError", base);
}

void bind_reducer(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Reducer>(module, "Reducer", "Averages named gradients over the ranks of a backend.")
      .def(nb::init<const nb::dict&, Backend&, bool, std::size_t, double>(), "parameters"_a,
           "backend"_a, nb::kw_only(), "main_grad"_a = false,
           "bucket_bytes"_a = gs::bucketing::ByArrival{}.cap_bytes,
           "deadline"_a = gs::WaitOptions{}.deadline.count(),
           "Collective. main_grad sums 16-bit gradients in fp32. The deadline is in seconds.")
      .def("add", &Reducer::add, "name"_a, "gradient"_a, "Hands over one contribution.")
      .def(
          "set_accumulating", [](Reducer& self, bool on) { self.base().set_accumulating(on); },
          "on"_a, unlocked, "Turn it on for every micro-batch but the last.")
      .def("finish", &Reducer::finish, unlocked, "Collective: ends the step.")
      .def(
          "abandon", [](Reducer& self) { self.base().abandon(); }, unlocked,
          "Ends the step so that every rank drops it.")
      .def(
          "gradient",
          [](Reducer& self, const std::string& name) -> std::optional<Gradient> {
            const gs::ParamId id = self.id_of(name);
            if (!self.base().has_gradient(id)) return std::nullopt;
            return Gradient{nb::find(self), id};
          },
          "name"_a, "The mean, until the next add or clear. None if no rank had a gradient.")
      .def(
          "clear", [](Reducer& self) { self.base().clear(); }, unlocked, "Drops the gradients.")
      .def(
          "broadcast_parameters",
          [](Reducer& self, int root) { self.base().broadcast_parameters(root); }, "root"_a = 0,
          unlocked, "Collective: copies the root's values into the constructor's arrays.")
      .def(
          "check_replicas", [](Reducer& self) { self.base().check_replicas(); }, unlocked,
          "Collective: raises DriftError if the constructor's arrays differ between ranks.")
      .def(
          "explain", [](Reducer& self) { return self.base().explain(); },
          "The last step in words.");
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's signature
NB_MODULE(gradsync_dlpack, module) {
  module.doc() = "gradsync's reducer for any host array that has __dlpack__.";
  bind_errors(module);

  nb::class_<Backend>(module, "Backend", "One rank's end of a channel, for one reducer.")
      .def_ro("rank", &Backend::rank)
      .def_ro("size", &Backend::size);
  module.def("threads", threads, "ranks"_a, "A backend for each of that many threads.");
  module.def("mpi", mpi, "This process's backend under mpirun: shared memory over MPI.");

  nb::class_<Report>(module, "Report", "What happened in a step.")
      .def_ro("step", &Report::step)
      .def_ro("unused", &Report::unused, "The parameters that no rank used.")
      .def_ro("late", &Report::late, "The parameters that missed their bucket and were repaired.")
      .def_ro("overlapped", &Report::overlapped, "For each bucket, whether it left before finish.")
      .def_ro("bytes_sent", &Report::bytes_sent);

  nb::class_<Gradient>(module, "Gradient", "A reduced gradient, for from_dlpack.")
      .def("__dlpack__", &Gradient::dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const Gradient& /*self*/) { return Gradient::device; });

  bind_reducer(module);
}
