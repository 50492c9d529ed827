// Three threads fit one number with momentum. One leaves, the others go on, and it comes back.

#include <array>
#include <cstdint>
#include <cstdio>
#include <gradsync/elastic.hpp>
#include <gradsync/elastic/threads.hpp>
#include <thread>

namespace {

/// Returns the weight. A rank that `quits` does so at step 20.
float fit_with_losses(gradsync::ElasticGroup group, int rank, bool quits) {
  group.rank = rank;
  std::array<float, 1> weight{};
  std::array<float, 1> momentum{};
  std::array<std::int64_t, 1> full_steps{};

  gradsync::Elastic job({{.name = "weight", .shape = {1}, .data = weight.data()}}, group,
                        {.min_ranks = 2, .state = {{"momentum", momentum}, {"steps", full_steps}}});
  while (full_steps[0] < 200) {
    const std::uint64_t step = job.begin_step();  // ranks join here
    if (quits && step == 20) break;
    const std::array gradient{weight[0] - static_cast<float>(rank)};
    job.reducer().add(0, gradient);
    if (!job.finish()) continue;  // every survivor drops the same step
    momentum[0] = (0.5F * momentum[0]) + job.reducer().gradient(0).as<float>()[0];
    weight[0] -= 0.1F * momentum[0];
    job.reducer().clear();
    full_steps[0] += job.ranks().size() == 3 ? 1 : 0;
  }
  return weight[0];
}

}  // namespace

int main() {
  const gradsync::ElasticGroup group = gradsync::elastic_threads(3);
  std::array<float, 3> weights{};
  std::thread first([&] { weights[1] = fit_with_losses(group, 1, false); });
  std::thread second([&] { weights[2] = fit_with_losses(group, 2, false); });
  (void)fit_with_losses(group, 0, true);
  weights[0] = fit_with_losses(group, 0, false);
  first.join();
  second.join();
  std::printf("weights: %.3f, %.3f, %.3f\n", weights[0], weights[1], weights[2]);
}
