#pragma once

#include <functional>
#include <string_view>

#include "gradsync/backend/any.hpp"
#include "gradsync/backend/threads.hpp"
#include "settings.hpp"
#include "trainer.hpp"

namespace gradsync::backend {
class Processes;
}  // namespace gradsync::backend

namespace train {

/// The body of `main`: reads the flags, calls `launch`, and turns an error into a message. The
/// status is 2 for bad input and 1 for any other failure.
int run_program(int argc, char** argv, std::string_view backend,
                const std::function<void(const Settings&)>& launch);

/// Trains `ranks` ranks as threads. Each calls `connect` for its backend.
void train_on_threads(
    const Settings& settings, int ranks,
    const std::function<gradsync::backend::Any(gradsync::backend::Threads)>& connect,
    const MakeAdamW& adamw = gradsync::adamw);

/// Trains the ranks as processes of this one. Each call of `connect` opens another channel to them.
void train_on_processes(
    const Settings& settings,
    const std::function<gradsync::backend::Any(const gradsync::backend::Processes&)>& connect);

/// Trains this process as one of the ranks. Each call of `connect` opens another channel to them.
void train_in_process(const Settings& settings,
                      const std::function<gradsync::backend::Any()>& connect,
                      const MakeAdamW& adamw = gradsync::adamw);

}  // namespace train
