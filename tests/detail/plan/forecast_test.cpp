#include <gradsync/detail/plan/forecast.hpp>

#include "support/small_model.hpp"

using namespace support;

namespace {

void teach(detail::Forecast& forecast, const Ids& arrivals) {
  for (const ParamId id : arrivals) forecast.arrive(id, false);
  forecast.learn();
  forecast.end_step();
}

}  // namespace

TEST_CASE("the forecast waits for as many arrivals as last time, none included") {
  detail::Forecast forecast(3);
  CHECK_FALSE(forecast.ready(2));
  teach(forecast, {1, 0, 1});
  teach(forecast, {});  // an empty step teaches nothing
  CHECK(forecast.ready(2));
  forecast.arrive(1, false);
  CHECK_FALSE(forecast.ready(1));
  forecast.arrive(1, false);
  CHECK(forecast.ready(1));
  CHECK_FALSE(forecast.ready(0));
}

TEST_CASE("the forecast rises at once and falls after eight steps") {
  detail::Forecast forecast(2);
  teach(forecast, {0, 1});
  for (int step = 0; step < 8; ++step) {
    CHECK_FALSE(forecast.ready(1));
    teach(forecast, {0});
  }
  CHECK(forecast.ready(1));
  teach(forecast, {0, 1});
  CHECK_FALSE(forecast.ready(1));
}

TEST_CASE("a parameter is presumed skipped after three followers, unless that was wrong lately") {
  detail::Forecast forecast(6);
  const Ids order{2, 0, 5, 1, 4, 3};
  teach(forecast, order);
  forecast.arrive(5, false);
  forecast.arrive(1, false);
  CHECK_FALSE(forecast.ready(2));
  forecast.arrive(4, false);
  CHECK(forecast.ready(2));
  CHECK(forecast.ready(0));
  CHECK_FALSE(forecast.ready(3));
  forecast.arrive(2, true);
  forecast.end_step();

  for (const ParamId id : {5, 1, 4}) forecast.arrive(id, false);
  CHECK(forecast.ready(0));
  CHECK_FALSE(forecast.ready(2));
}
