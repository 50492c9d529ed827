#include <cstdio>
#include <gradsync/gradsync.hpp>
#include <vector>

int main() {
  gradsync::run_threads(4, [](gradsync::backend::Threads ranks) {
    std::vector<float> weight(1000), head(10);
    gradsync::Reducer reducer(
        {gradsync::parameter("weight", weight), gradsync::parameter("head", head)},
        std::move(ranks));

    const std::vector<float> gradient(1000, static_cast<float>(reducer.rank()));
    reducer.add(0, gradient);  // as often as backward likes, in any order, or never
    reducer.finish();

    if (reducer.rank() == 0) {
      std::printf("weight: %g, head: %s\n", reducer.gradient(0).as<float>()[0],
                  reducer.has_gradient(1) ? "present" : "absent");
    }
    reducer.clear();
  });
}
