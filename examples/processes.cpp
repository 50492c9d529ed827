// Four processes on this host, with no launcher and no library. It prints "mean: 1.5".

#include <cstdio>
#include <gradsync/backend/processes.hpp>
#include <gradsync/gradsync.hpp>
#include <utility>
#include <vector>

int main() {
  const std::vector<gradsync::Parameter> parameters{{"weight", {3}}};
  gradsync::run_processes(4, [&](gradsync::backend::Processes ranks) {
    gradsync::Reducer reducer(parameters, std::move(ranks));
    const std::vector<float> gradient(3, static_cast<float>(reducer.rank()));
    reducer.add(0, gradient);
    reducer.finish();
    if (reducer.rank() == 0) std::printf("mean: %g\n", reducer.gradient(0).as<float>()[0]);
  });
}
