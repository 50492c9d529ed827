#include <limits>

#include "support/small_model.hpp"

using namespace support;

TEST_CASE("a bad call throws an error that names the parameter, and loses nothing") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(3), std::move(end), {}, one_each);
    const auto refused = [&](auto call, const char* name, std::string_view words) {
      CHECK(expect_error<UsageError>(call, {words}).parameters() == Names{name});
    };
    const std::vector<float> right(16, 1);
    expect_error<UsageError>([&] { reducer.wait(); }, {"start_finish"});
    expect_error<UsageError>([&] { reducer.norm(); }, {"after finish"});
    give(reducer, 1, 2);

    expect_error<UsageError>([&] { reducer.add(3, right); }, {"parameter 3", "only 3"});
    expect_error<UsageError>([&] { reducer.skip(~ParamId{0}); }, {"only 3"});
    refused([&] { reducer.add(1, std::vector<float>(15)); }, "b", "gradient has 15");
    refused([&] { reducer.add(1, std::vector<double>(16)); }, "b", "gradient is fp64");
    refused([&] { reducer.add(1, ConstView(nullptr, 16, DType::f32)); }, "b", "null pointer");
    refused([&] { reducer.add(1, ConstView(right.data(), 16, Memory::cuda)); }, "b", "CUDA memory");
    refused([&] { (void)reducer.gradient(1); }, "b", "Call finish first");
    refused([&] { reducer.declare_final(1); }, "b", "not a stable place");
    expect_error<UsageError>([&] { reducer.set_weight(2); }, {"weighted_mean"});
    expect_error<UsageError>([&] { reducer.set_weight(-1); }, {"not negative"});
    expect_error<UsageError>([&] { reducer.set_loss_scale(0); }, {"positive"});
    expect_error<UsageError>([&] { reducer.broadcast_parameters(); }, {"middle of a step"});

    Slot slot = reducer.slot(0);
    refused([&] { reducer.add(0, right); }, "a", "open slot");
    refused([&] { reducer.finish(); }, "a", "open slot");
    refused([&] { reducer.launch(3); }, "a", "open slot");
    CHECK_FALSE(reducer.launched(2));
    for (float& value : slot.view().as<float>()) value = 5;
    slot.commit();
    refused([&] { slot.commit(); }, "a", "committed before");

    (void)reducer.place(2);
    refused([&] { reducer.launch(1); }, "c", "Declare it final");
    reducer.declare_final(2);
    refused([&] { reducer.declare_final(2); }, "c", "twice");
    refused([&] { reducer.clear(2); }, "c", "bucket has left");
    expect_error<UsageError>([&] { reducer.set_weight(0); }, {"first launch"});

    reducer.start_finish();
    refused([&] { reducer.add(1, right); }, "b", "between start_finish and wait");
    expect_error<UsageError>([&] { reducer.start_finish(); }, {"between"});
    reducer.wait();
    CHECK(value_of(reducer, 0) == 5);
    CHECK(value_of(reducer, 1) == 2);
    CHECK(value_of(reducer, 2) == 0);
    refused([&] { reducer.broadcast_parameters(); }, "a", "no data pointer");
    expect_error<UsageError>([&] { (void)reducer.gradient(0).as<double>(); }, {"fp32"});
    expect_error<UsageError>([&] { reducer.clip(0); }, {"positive"});
  });
}

namespace {

/// Builds a reducer on three ranks, of which rank 2 makes a change, and returns the shared error.
template <class ErrorType, class Change>
ErrorType refusal_of(Change change, std::initializer_list<std::string_view> parts) {
  std::vector<std::optional<ErrorType>> errors(3);
  run_threads(3, [&](Threads end) {
    const auto rank = static_cast<std::size_t>(end.rank());
    std::vector<Parameter> model = letters(4);
    Options options;
    bucketing::BySize buckets;
    if (rank == 2) change(model, options, buckets);
    errors[rank] =
        expect_error<ErrorType>([&] { Reducer(model, std::move(end), options, buckets); }, parts);
  });
  for (const auto& error : errors) {
    CHECK(std::string(error->what()) == errors[0]->what());
    CHECK(error->ranks() == Ranks{2});
  }
  return *errors[0];
}

template <class ErrorType, class Change>
ErrorType refusal_of_model(Change change, std::initializer_list<std::string_view> parts) {
  return refusal_of<ErrorType>([&](auto& model, auto&, auto&) { change(model); }, parts);
}

}  // namespace

TEST_CASE("differing manifests give every rank the same error, with the first difference") {
  using Model = std::vector<Parameter>;
  const auto shapes = [](Model& model) {
    model[1].shape = {4, 4};
    model[3].name = "other";
  };
  CHECK(
      refusal_of_model<MismatchError>(shapes, {"'b' [16]", "rank 2", "'b' [4, 4]"}).parameters() ==
      Names{"b"});
  refusal_of_model<MismatchError>([](Model& m) { m[2].name = "z\n"; }, {"'c'", "'z\\x0a'"});
  refusal_of_model<MismatchError>([](Model& m) { m[0].dtype = DType::bf16; }, {"'a'", "bf16"});
  refusal_of_model<MismatchError>([](Model& m) { m[3].frozen = true; }, {"'d'", "frozen"});
  refusal_of_model<MismatchError>([](Model& m) { m.pop_back(); }, {"'d'", "nothing more"});
  refusal_of_model<MismatchError>([](Model& m) { m.push_back({"e", {1}}); },
                                  {"'e'", "nothing more"});
  refusal_of<MismatchError>([](auto&, auto&, auto& buckets) { buckets = one_each; },
                            {"'c' in bucket 0", "'c' in bucket 1"});
  refusal_of<MismatchError>([](auto&, Options& o, auto&) { o.reduction = Reduction::sum; },
                            {"reduction mean", "reduction sum"});
}

TEST_CASE("bad parameters or a passed limit on one rank are refused on all" *
          doctest::test_suite("faults")) {
  using Model = std::vector<Parameter>;
  constexpr std::int64_t huge = std::numeric_limits<std::int64_t>::max();
  refusal_of_model<UsageError>([](Model& m) { m[1].name = "a"; },
                               {"on rank 2", "'a' is listed twice"});
  refusal_of_model<UsageError>([](Model& m) { m[1].shape = {3, -1}; }, {"'b'", "[3, -1]"});
  refusal_of_model<UsageError>([](Model& m) { m[1].dtype = DType::i32; }, {"'b' is int32"});
  refusal_of_model<ResourceError>([](Model& m) { m[1].shape = {huge, huge}; }, {"'b'", "limit"});
  refusal_of_model<ResourceError>([](Model& m) { m[1].shape = {1LL << 32, 1LL << 32}; },
                                  {"'b'", "limit"});
  refusal_of_model<ResourceError>([](Model& m) { m[1].shape = Shape(65, 1); },
                                  {"'b'", "64 dimensions"});
  refusal_of_model<ResourceError>([](Model& m) { m[1].name = std::string(4097, 'x'); }, {"4096"});
  expect_error<UsageError>([] { Threads::group(0); }, {"1 to 65536"});
  expect_error<UsageError>([] { Reducer(letters(1), Threads(), {.wait = {.deadline = {}}}); },
                           {"deadline"});
}

TEST_CASE("overlapping gradient memory is refused") {
  std::vector<float> flat(31);
  std::vector<Parameter> model = letters(2);
  model[0].gradient = flat.data();
  model[1].gradient = &flat[15];
  expect_error<UsageError>([&] { Reducer(model, Threads()); }, {"'a'", "overlaps", "'b'"});
}

TEST_CASE("a model with no parameters, or only empty ones, takes steps") {
  run_threads(2, [](Threads end) {
    Reducer none(std::vector<Parameter>(), end.duplicate());
    CHECK(none.finish().outcome == Outcome::reduced);
    Reducer empty({Parameter{"empty", {3, 0}}, Parameter{"scalar", {}}}, std::move(end));
    if (empty.rank() == 1) empty.add(0, ConstView(nullptr, 0, DType::f32));
    give(empty, 1, 4);
    empty.finish();
    CHECK(empty.has_gradient(0));
    CHECK(empty.gradient(1).count == 1);
    CHECK(empty.norm().value == 4);
  });
}

TEST_CASE("any type with a name, a shape and a dtype is a parameter view") {
  struct Tensor {
    std::array<int, 2> extents;
    [[nodiscard]] std::string name() const { return "t" + std::to_string(extents[0]); }
    [[nodiscard]] const std::array<int, 2>& shape() const { return extents; }
    static DType dtype() { return DType::bf16; }
  };
  static_assert(ParameterView<Tensor>);
  const Reducer reducer(std::vector<Tensor>{{{2, 3}}, {{4, 5}}}, Threads());
  CHECK(reducer.parameters()[1].name == "t4");
  CHECK(reducer.parameters()[1].shape == Shape{4, 5});
  CHECK(reducer.parameters()[1].dtype == DType::bf16);
}
