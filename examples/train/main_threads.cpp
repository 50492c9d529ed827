#include "job.hpp"

int main(int argc, char** argv) {
  return train::run_program(argc, argv, "threads", [](const train::Settings& settings) {
    train::train_on_threads(settings, settings.ranks_or(2),
                            [](gradsync::backend::Threads threads) { return threads; });
  });
}
