#include "job.hpp"

#include <cerrno>
#include <clocale>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradsync/backend/processes.hpp"
#include "text.hpp"
#include "trainer.hpp"

namespace train {
namespace {

namespace gs = gradsync;
namespace fs = std::filesystem;

Text load_text(const Settings& settings, bool speak) {
  Text text = read_text(settings.text);
  if (text.cut && speak) {
    std::printf("Only the first %zu MiB of the text are used.\n", Text::most_bytes >> 20U);
  }
  return text;
}

// Processes would each get a different part of a pipe.
void require_regular_text(const Settings& settings) {
  std::error_code ignored;
  if (fs::is_other(settings.text, ignored)) {
    throw BadInput(quote(settings.text) + " is not a regular file, and each process must read it." +
                   " Save it to a file first.");
  }
}

void write_trace(const std::string& path, std::string_view json, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << json << std::flush;
  if (!file) {
    const std::string cause = std::generic_category().message(errno);
    throw BadInput("cannot write the trace to " + quote(path) + ": " + cause + ".");
  }
}

// Before training, and without touching what the file holds.
void require_writable_trace(const Settings& settings) {
  if (settings.trace.empty()) return;
  std::error_code ignored;
  if (fs::equivalent(settings.trace, settings.text, ignored)) {
    throw BadInput("--trace would overwrite the text, " + quote(settings.text) + ".");
  }
  const fs::file_status status = fs::symlink_status(settings.trace, ignored);
  if (fs::is_other(settings.trace, ignored)) return;  // opening a pipe would end its reader
  write_trace(settings.trace, "", std::ios::app);
  if (status.type() == fs::file_type::not_found) fs::remove(settings.trace, ignored);
}

std::shared_ptr<gs::Trace> trace_for(const Settings& settings) {
  return settings.trace.empty() ? nullptr : std::make_shared<gs::Trace>();
}

/// Every rank's text on rank 0, and nothing on the others.
std::vector<std::string> collect(gs::backend::Any backend, const std::string& own) {
  gs::Watch watch;
  backend.open(watch);
  gs::Device& device = backend.device();
  const auto rank = static_cast<std::size_t>(backend.rank());
  std::vector<std::uint64_t> lengths(static_cast<std::size_t>(backend.size()));
  lengths[rank] = own.size();
  backend.combine_bits(lengths, watch);

  std::vector<std::string> texts;
  for (std::size_t root = 0; root < lengths.size(); ++root) {
    const gs::Buffer memory = device.allocate(lengths[root]);
    const gs::View bytes(memory.get(), lengths[root], gs::DType::u8, device.memory());
    if (root == rank) device.write(bytes, own.data(), backend.stream());
    backend.broadcast(bytes, static_cast<int>(root), watch);
    backend.drain(watch);
    if (rank == 0)
      device.read(texts.emplace_back(bytes.count, ' ').data(), bytes, backend.stream());
  }
  return texts;
}

void train_and_trace(const Settings& settings, const Text& text, gs::backend::Any backend,
                     const std::function<gs::backend::Any()>& connect, const MakeAdamW& adamw) {
  const bool first = backend.rank() == 0;
  const std::shared_ptr<gs::Trace> trace = trace_for(settings);
  train_rank(settings, text.bytes, std::move(backend), trace, adamw);
  if (!trace) return;
  const std::vector<std::string> traces = collect(connect(), trace->json());
  if (first) write_trace(settings.trace, gs::Trace::merge(traces), std::ios::trunc);
}

void require_written_output() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    throw std::runtime_error("the results could not be written to the standard output.");
  }
}

}  // namespace

int run_program(int argc, char** argv, std::string_view backend,
                const std::function<void(const Settings&)>& launch) {
  (void)std::setlocale(LC_CTYPE, "");  // decides which characters of the sample can be shown
  try {
    const Settings settings = parse_settings({argv + 1, argv + argc}, backend);
    if (settings.help) {
      (void)std::fputs(usage, stdout);
    } else if (settings.check) {
      if (backend == "mpi") require_regular_text(settings);
      read_text(settings.text);
      require_writable_trace(settings);
    } else {
      launch(settings);
    }
    require_written_output();
    return 0;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "train: %s\n", error.what());
    return dynamic_cast<const BadInput*>(&error) != nullptr ? 2 : 1;
  }
}

void train_on_threads(const Settings& settings, int ranks,
                      const std::function<gs::backend::Any(gs::backend::Threads)>& connect,
                      const MakeAdamW& adamw) {
  const Text text = load_text(settings, true);
  require_writable_trace(settings);
  const std::shared_ptr<gs::Trace> trace = trace_for(settings);
  gs::run_threads(ranks, [&](gs::backend::Threads threads) {
    train_rank(settings, text.bytes, connect(std::move(threads)), trace, adamw);
  });
  if (trace) write_trace(settings.trace, trace->json(), std::ios::trunc);
}

void train_on_processes(
    const Settings& settings,
    const std::function<gs::backend::Any(const gs::backend::Processes&)>& connect) {
  const Text text = load_text(settings, true);
  require_writable_trace(settings);
  gs::run_processes(settings.ranks_or(2), [&](const gs::backend::Processes& rank) {
    train_and_trace(settings, text, connect(rank), [&] { return connect(rank); }, gs::adamw);
    require_written_output();
  });
}

void train_in_process(const Settings& settings, const std::function<gs::backend::Any()>& connect,
                      const MakeAdamW& adamw) {
  gs::backend::Any backend = connect();
  const bool first = backend.rank() == 0;
  if (backend.size() != settings.ranks_or(backend.size()) || backend.size() > most_ranks) {
    throw BadInput("the launcher started " + std::to_string(backend.size()) +
                   " processes. That must be the number of --ranks, and at most " +
                   std::to_string(most_ranks) + ".");
  }
  require_regular_text(settings);
  const Text text = load_text(settings, first);
  if (first) require_writable_trace(settings);
  train_and_trace(settings, text, std::move(backend), connect, adamw);
}

}  // namespace train
