#pragma once

// Short spellings for tests of the C interface. They see gradsync through c_api.h alone.

#include <doctest/doctest.h>
#include <gradsync/c_api.h>

#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace c_api {

#define OK(call) CHECK_MESSAGE((call) == GRADSYNC_OK, std::string(gradsync_last_error()->message))

inline constexpr std::int64_t width = 256;

template <class Struct>
Struct sized() {
  Struct result{};
  result.struct_size = sizeof(Struct);
  return result;
}

inline void fails(gradsync_status status, gradsync_status expected, std::string_view words = "") {
  const std::string message = gradsync_last_error()->message;
  CHECK_MESSAGE(status == expected, message);
  CHECK(gradsync_last_error()->status == expected);
  CHECK_MESSAGE(message.find(words) != std::string::npos, message);
}

inline void refused(gradsync_status status, std::string_view words) {
  fails(status, GRADSYNC_ERROR_USAGE, words);
}

inline std::vector<int> blamed() {
  const gradsync_error& error = *gradsync_last_error();
  return {error.ranks, error.ranks + error.rank_count};
}

using RankMain = std::function<int(gradsync_backend*, int rank)>;

inline int call_rank(gradsync_backend* backend, void* body) {
  return (*static_cast<RankMain*>(body))(backend, gradsync_backend_rank(backend));
}

inline gradsync_status try_threads(int ranks, RankMain body) {
  return gradsync_run_threads(ranks, call_rank, &body);
}

inline void on_threads(int ranks, const std::function<void(gradsync_backend*, int rank)>& body) {
  OK(try_threads(ranks, [&](gradsync_backend* backend, int rank) {
    body(backend, rank);
    return 0;
  }));
}

inline gradsync_parameter tensor(const char* name, int dtype = GRADSYNC_F32) {
  auto parameter = sized<gradsync_parameter>();
  parameter.name = name;
  parameter.shape = &width;
  parameter.dimensions = 1;
  parameter.dtype = dtype;
  return parameter;
}

struct Model {
  Model(std::initializer_list<gradsync_parameter> parameters = {tensor("a"), tensor("b")}) {
    OK(gradsync_model_create(&handle));
    for (const auto& parameter : parameters) OK(gradsync_model_add(handle, &parameter, nullptr));
  }
  Model(const Model&) = delete;
  ~Model() { gradsync_model_destroy(handle); }

  gradsync_model* handle = nullptr;
};

struct Reducer {
  explicit Reducer(gradsync_backend* backend,
                   const gradsync_options& options = sized<gradsync_options>(),
                   const Model& model = {}) {
    OK(gradsync_reducer_create(backend, model.handle, &options, &handle));
  }
  Reducer(const Reducer&) = delete;
  ~Reducer() { gradsync_reducer_destroy(handle); }
  operator gradsync_reducer*() const { return handle; }

  [[nodiscard]] gradsync_status give(std::size_t id, double value) const {
    const std::vector<float> gradient(width, static_cast<float>(value));
    return gradsync_add(handle, id, gradient.data(), gradient.size(), GRADSYNC_F32, nullptr);
  }

  [[nodiscard]] gradsync_view gradient(std::size_t id) const {
    auto view = sized<gradsync_view>();
    OK(gradsync_gradient(handle, id, &view));
    return view;
  }

  /// The value that every element of an fp32 gradient has, or -999 if it is absent or they differ.
  [[nodiscard]] float value(std::size_t id) const {
    const gradsync_view view = gradient(id);
    const std::span values(static_cast<float*>(view.data), view.count);
    for (const float one : values) {
      if (one != values[0]) return -999;
    }
    return values.empty() ? -999 : values[0];
  }

  [[nodiscard]] gradsync_report report() const {
    auto last = sized<gradsync_report>();
    OK(gradsync_get_report(handle, &last));
    return last;
  }

  gradsync_reducer* handle = nullptr;
};

struct ElasticGroup {
  explicit ElasticGroup(int threads) { OK(gradsync_elastic_threads(threads, &handle)); }
  ElasticGroup(const ElasticGroup&) = delete;
  ~ElasticGroup() { gradsync_elastic_group_destroy(handle); }
  operator gradsync_elastic_group*() const { return handle; }

  gradsync_elastic_group* handle = nullptr;
};

/// One step on a new reducer. Returns 0 if it gives the mean, for ranks that cannot use CHECK.
inline int mean_of_ranks(gradsync_backend* backend,
                         const gradsync_options& options = sized<gradsync_options>()) {
  const Reducer reducer(backend, options);
  if (const auto status = reducer.give(0, 2 * gradsync_rank(reducer))) return status;
  if (const auto status = gradsync_finish(reducer, nullptr)) return status;
  const float error = reducer.value(0) - static_cast<float>(gradsync_size(reducer) - 1);
  return error * error < 1e-10F ? 0 : 1;
}

}  // namespace c_api
