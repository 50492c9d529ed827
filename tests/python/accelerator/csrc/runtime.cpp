// The device's streams and launches, and the simulator's controls for simulated.py.

#include "runtime.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "sim/nccl_faults.hpp"
#include "sim/world.hpp"

namespace sim::accelerator {
namespace {

/// The world's lock guards it.
struct Controls {
  std::array<std::uint64_t, 2> generator{};  ///< A seed, and the launches since it was set.
  bool watches_waits = false;
  std::set<std::string> sites;
  std::string dropped;
};
Controls& controls() {
  static auto* const one = new Controls();
  return *one;
}

/// The innermost three calls of gradsync's extension that have led here, as offsets in its file.
/// Empty if something else has called the simulator.
std::string site_in_extension() {
  std::array<void*, 24> frames{};
  const auto depth = static_cast<std::size_t>(backtrace(frames.data(), frames.size()));
  std::string site;
  int found = 0;
  for (std::size_t i = 0; i < depth && found < 3; ++i) {
    Dl_info library{};
    if (dladdr(frames[i], &library) == 0) break;
    const std::string_view file = library.dli_fname;
    if (file.ends_with("libsimulated.so")) continue;
    if (file.find("gradsync/_C.") == std::string_view::npos) break;
    const auto offset = static_cast<char*>(frames[i]) - static_cast<char*>(library.dli_fbase);
    site += (found++ == 0 ? "" : " ") + std::to_string(offset);
  }
  return site;
}

/// Notes the wait's site, and says whether to drop it.
bool note_wait(cudaStream_t first, cudaStream_t then) {
  if (!controls().watches_waits || first == then) return false;
  const std::string site = site_in_extension();
  if (site.empty()) return false;
  controls().sites.insert(site);
  return !controls().dropped.empty() && site.starts_with(controls().dropped);
}

template <class Lines>
const char* take_lines(Lines& lines) {
  thread_local std::string text;
  text.clear();
  for (const std::string& line : std::exchange(lines, {})) text += line + "\n";
  return text.c_str();
}

std::vector<Mark> unfinished() {
  std::vector<Mark> marks;
  for (CUstream_st& stream : world().streams) {
    if (!stream.queue.empty()) marks.push_back({&stream, stream.clock});
  }
  return marks;
}

}  // namespace

std::int64_t id_of(cudaStream_t stream) {
  return stream == nullptr || stream->id < devices ? 0 : static_cast<std::int64_t>(stream->id);
}

cudaStream_t stream_with(std::int64_t id) {
  return id == 0 ? nullptr : &Call()->streams.at(static_cast<std::size_t>(id));
}

cudaStream_t pool_stream(bool urgent) {
  struct Pool {
    std::array<cudaStream_t, 32> streams{};
    std::size_t taken = 0;
  };
  static std::array<std::array<Pool, 2>, devices> pools;
  const Call call;
  Pool& pool = pools[static_cast<std::size_t>(current_device)][urgent ? 1 : 0];
  cudaStream_t& stream = pool.streams[pool.taken++ % pool.streams.size()];
  if (stream == nullptr) stream = call->make_stream(current_device);
  stream->urgent = urgent;
  return stream;
}

cudaEvent_t make_event() {
  cudaEvent_t event = nullptr;
  (void)cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  --Call()->counts[static_cast<std::size_t>(current_device)].allocations;
  return event;
}

cudaError_t launch_operator(cudaStream_t stream, const char* name, bool random,
                            std::function<void(std::uint64_t)> kernel) {
  const Call call;
  ++call->counts[static_cast<std::size_t>(current_device)].kernels;
  return call->enqueue(call->stream(stream), name, [random, kernel = std::move(kernel)] {
    auto& [seed, launches] = controls().generator;
    const std::uint64_t drawn = random ? (seed * 1000003) + launches++ : 0;
    return Work([kernel, drawn] {
      kernel(drawn);
      return true;
    });
  });
}

bool is_sizes_only() { return Call()->config.sizes_only; }

void keep_running() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::thread([] {
      for (std::vector<Mark> marks;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
        const Call call;
        for (const Mark& mark : std::exchange(marks, unfinished())) call->push_towards(mark);
      }
    }).detach();
  });
}

SIM_EXPORT void sim_configure(int schedule, bool sizes_only, bool in_progress) {
  const Call call;
  call->config.schedule = static_cast<Schedule>(schedule);
  call->config.sizes_only = sizes_only;
  call->config.in_progress = in_progress;
  call->config.drop_wait = note_wait;
}

/// Runs all work that can run, which is no wait of the host and orders nothing.
SIM_EXPORT void sim_run_queued_work() {
  const Call call;
  for (const Mark& mark : unfinished()) call->push_towards(mark);
}

/// One line for each count of the current device: its name and its value.
SIM_EXPORT const char* sim_counts() {
  const Counts now = counts(current_device);
  std::vector<std::string> lines;
  for (const auto& [name, value] : std::map<std::string, std::size_t>{
           {"kernels", now.kernels},
           {"syncs", now.syncs},
           {"allocations", now.allocations},
           {"collectives", now.collectives},
           {"registered", now.registered},
           {"urgent", now.urgent},
           {"communicators", now.communicators},
           {"threads", now.threads},
           {"nccl_calls", now.nccl_calls},
           {"bytes_read", now.bytes_read},
           {"bytes_written", now.bytes_written},
           {"bytes_sent", now.bytes_sent},
           {"copies", now.copies},
       }) {
    lines.push_back(name + " " + std::to_string(value));
  }
  return take_lines(lines);
}

/// Returns the faults that were collected so far.
SIM_EXPORT const char* sim_collect_faults(bool on) {
  const Call call;
  call->collects_faults = on;
  return take_lines(call->faults);
}

/// Returns the sites of the waits that were watched so far.
SIM_EXPORT const char* sim_watch_waits(bool on, const char* dropped) {
  const Call call;
  controls().watches_waits = on;
  controls().dropped = dropped;
  return take_lines(controls().sites);
}

SIM_EXPORT void sim_get_generator(std::uint64_t* state) {
  const Call call;
  std::ranges::copy(controls().generator, state);
}

SIM_EXPORT void sim_set_generator(std::uint64_t seed, std::uint64_t launches) {
  const Call call;
  controls().generator = {seed, launches};
}

SIM_EXPORT std::int64_t sim_stream_id(cudaStream_t stream) { return id_of(stream); }

SIM_EXPORT bool sim_is_capturing(std::int64_t stream_id) {
  cudaStream_t stream = stream_with(stream_id);
  return Call()->stream(stream)->capture != nullptr;
}

/// The fields that PyTorch can set, of the current device's newest communicator.
SIM_EXPORT const char* sim_nccl_config() {
  const ncclConfig_t config = nccl_configs(current_device).back();
  std::vector<std::string> lines{"min_ctas " + std::to_string(config.minCTAs),
                                 "max_ctas " + std::to_string(config.maxCTAs),
                                 "cga_cluster_size " + std::to_string(config.cgaClusterSize)};
  if (config.netName != nullptr) lines.push_back(std::string("net_name ") + config.netName);
  return take_lines(lines);
}

SIM_EXPORT void sim_pause(bool paused) { pause(current_device, paused); }
SIM_EXPORT void sim_break_link(bool hangs) { break_link(current_device, hangs); }

}  // namespace sim::accelerator
