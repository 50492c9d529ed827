#include "gradsync/backend/mpi.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "job.hpp"

int main(int argc, char** argv) {
  namespace backend = gradsync::backend;
  return train::run_program(argc, argv, "mpi", [](const train::Settings& settings) {
    const backend::MpiSession session;
    train::train_in_process(settings, [&]() -> backend::Any {
      if (settings.shared_memory) return backend::SharedMemory(backend::Mpi());
      return backend::Mpi();
    });
  });
}
