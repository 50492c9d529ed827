#pragma once

// The C functions that make backends and start ranks, but for those that need another library.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/backend/processes.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/c_api/arguments.hpp"
#include "gradsync/c_api/backend_handle.hpp"
#include "gradsync/c_api/callback_backend.hpp"
#include "gradsync/c_api/thread_ranks.hpp"

namespace gradsync::detail::c {

inline std::unique_ptr<gradsync_backend> handle_of(const std::shared_ptr<ThreadRank>& rank) {
  return std::make_unique<gradsync_backend>([rank] { return rank->next(); });
}

inline void run_rank(gradsync_rank_main rank_main, gradsync_backend& backend, void* context) {
  LastError& last = LastError::of_this_thread();
  last.clear();  // a forked rank has its parent's
  backend.borrowed = true;
  const int result = rank_main(&backend, context);
  if (result == 0) return;
  if (result == last.shown().status) std::rethrow_exception(last.exception());
  const int rank = backend.source->rank();
  throw AbortedError(cat("rank ", rank, " returned ", result, "."), {.ranks = {rank}});
}

extern "C" {

void gradsync_backend_destroy(gradsync_backend* backend) {
  if (is_handle(backend) && !backend->borrowed) delete backend;
}

int gradsync_backend_rank(const gradsync_backend* backend) {
  return is_handle(backend) ? backend->source->rank() : -1;
}

int gradsync_backend_size(const gradsync_backend* backend) {
  return is_handle(backend) ? backend->source->size() : -1;
}

gradsync_status gradsync_run_threads(int ranks, gradsync_rank_main rank_main, void* context) {
  return status_of([&] {
    if (rank_main == nullptr) refuse_null("rank_main");
    run_threads(ranks, [&](backend::Threads end) {
      const auto rank = std::make_shared<ThreadRank>(std::move(end));
      const auto handle = handle_of(rank);
      try {
        run_rank(rank_main, *handle, context);
      } catch (const std::exception& error) {
        rank->abort(error.what());
        throw;
      }
    });
  });
}

gradsync_status gradsync_run_processes(int ranks, gradsync_rank_main rank_main, void* context,
                                       const gradsync_process_options* options) {
  return status_of([&] {
    if (rank_main == nullptr) refuse_null("rank_main");
    ProcessOptions chosen;
    if (const double grace = read_options(options).grace_seconds; grace != 0) {
      chosen.grace = Seconds(grace);
    }
    const auto in_child = [&](const backend::Processes& root) {
      gradsync_backend handle([&root] { return backend::Any(root.duplicate()); });
      run_rank(rank_main, handle, context);
    };
    run_processes(ranks, in_child, chosen);
  });
}

gradsync_status gradsync_backend_threads(int ranks, gradsync_backend** backends) {
  return status_of([&] {
    required(backends, "backends");
    std::vector<std::unique_ptr<gradsync_backend>> made;
    for (backend::Threads& end : backend::Threads::group(ranks)) {
      made.push_back(handle_of(std::make_shared<ThreadRank>(std::move(end))));
    }
    for (auto& one : made) *backends++ = one.release();
  });
}

gradsync_status gradsync_backend_shared_memory(gradsync_backend* inner, const char* host,
                                               gradsync_backend** backend) {
  return create(backend, "backend", [&] {
    const backend::SharedMemoryOptions options{host == nullptr ? "" : host};
    return std::make_unique<gradsync_backend>([source = required(inner, "inner").source, options] {
      return backend::Any(backend::SharedMemory<backend::Any>(source->next(), options));
    });
  });
}

gradsync_status gradsync_backend_callbacks(const gradsync_callbacks* callbacks,
                                           gradsync_backend** backend) {
  return create(backend, "backend", [&] {
    return std::make_unique<gradsync_backend>(
        [shared = std::make_shared<Callbacks>(read_struct(callbacks))] {
          return backend::Any(CallbackBackend(shared));
        });
  });
}

gradsync_status gradsync_watch_check(gradsync_watch* watch) {
  const gradsync_status status = status_of([&] { required(watch, "watch").watch.check(); });
  if (status != GRADSYNC_OK && watch != nullptr) {
    watch->failure = LastError::of_this_thread().exception();
  }
  return status;
}

gradsync_status gradsync_watch_fail(gradsync_watch* watch, int peer, const char* message) {
  const gradsync_status status = status_of([&] {
    required(watch, "watch");
    const std::string text = message == nullptr ? "a callback failed" : message;
    if (peer < 0) throw BackendError(text);
    throw PeerError(cat("rank ", peer, " is gone: ", text), {.ranks = {peer}});
  });
  if (watch != nullptr) watch->failure = LastError::of_this_thread().exception();
  return status;
}

}  // extern "C"
}  // namespace gradsync::detail::c
