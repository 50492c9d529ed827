#include "gradsync/backend/processes.hpp"
#include "job.hpp"

int main(int argc, char** argv) {
  return train::run_program(argc, argv, "processes", [](const train::Settings& settings) {
    train::train_on_processes(
        settings, [](const gradsync::backend::Processes& rank) { return rank.duplicate(); });
  });
}
