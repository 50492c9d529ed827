#include "gradsync/adapters/dlpack.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "support/small_model.hpp"

namespace dlpack_test {

using namespace support;
using Floats = std::vector<float>;

/// A tensor that owns its description. No `strides` means a null pointer.
struct Described {
  Described(void* data, Shape extents, Shape steps = {}, std::uint64_t byte_offset = 0)
      : shape(std::move(extents)), strides(std::move(steps)) {
    tensor = {data,
              {kDLCPU, 0},
              static_cast<int>(shape.size()),
              {kDLFloat, 32, 1},
              shape.data(),
              strides.empty() ? nullptr : strides.data(),
              byte_offset};
  }
  Described(const Described&) = delete;

  Shape shape;
  Shape strides;
  DLTensor tensor{};
};

/// The elements in row-major order, by DLPack's definition of an address.
template <class T>
std::vector<T> elements_of(const DLTensor& tensor) {
  const std::int64_t count =
      std::accumulate(tensor.shape, tensor.shape + tensor.ndim, std::int64_t{1}, std::multiplies());
  std::vector<T> elements(static_cast<std::size_t>(count));
  for (std::int64_t flat = 0; flat < count; ++flat) {
    std::int64_t rest = flat;
    std::int64_t at = 0;
    for (int axis = tensor.ndim; axis-- > 0; rest /= tensor.shape[axis]) {
      at += rest % tensor.shape[axis] * tensor.strides[axis];
    }
    const char* first = static_cast<const char*>(tensor.data) + tensor.byte_offset;
    std::memcpy(&elements[flat], first + (at * std::int64_t{sizeof(T)}), sizeof(T));
  }
  return elements;
}

template <class Managed>
auto owned(Managed* tensor) {
  const auto release = [](Managed* self) { self->deleter(self); };
  return std::unique_ptr<Managed, decltype(release)>(tensor);
}

Threads alone() { return std::move(Threads::group(1)[0]); }

Shape dense_strides(const Shape& shape, std::mt19937& random) {
  std::vector<std::size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::shuffle(axes.begin(), axes.end(), random);
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (const std::size_t axis : axes) {
    strides[axis] = shape[axis] == 1 ? static_cast<std::int64_t>(random() % 99) - 9 : stride;
    stride *= shape[axis];
  }
  return strides;
}

template <class T>
void check_random_layouts(DLDataType type) {
  std::mt19937 random(type.bits + type.code);
  std::vector<T> pool(1000);
  for (T& value : pool) value = T(static_cast<float>(random() % 100) + 1);
  std::vector<T> weights(256);

  for (int trial = 0; trial < 100; ++trial) {
    Shape shape(random() % 5);
    for (std::int64_t& extent : shape) extent = 1 + static_cast<std::int64_t>(random() % 4);
    Described values(weights.data(), shape, dense_strides(shape, random));
    Shape strides = trial % 3 == 0 ? values.strides : dense_strides(shape, random);
    if (trial % 3 == 2) {
      for (std::int64_t& stride : strides) stride = static_cast<std::int64_t>(random() % 41) - 20;
    }
    Described given(pool.data(), shape, strides, (300 + (random() % 100)) * sizeof(T));
    values.tensor.dtype = given.tensor.dtype = type;

    DlpackModel model;
    model.append("w", values.tensor);
    Reducer reducer(model, alone());
    model.add(reducer, 0, given.tensor);
    reducer.finish();

    const auto result = owned(model.gradient<DLManagedTensor>(reducer, 0));
    const DLTensor& out = result->dl_tensor;
    REQUIRE(Shape(out.shape, out.shape + out.ndim) == shape);
    CHECK((out.dtype.code == type.code && out.dtype.bits == type.bits && out.dtype.lanes == 1));
    CHECK(std::ranges::equal(elements_of<T>(out), elements_of<T>(given.tensor), [](T a, T b) {
      return static_cast<float>(a) == static_cast<float>(b);
    }));
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1) CHECK(out.strides[axis] == values.strides[axis]);
    }
  }
}

TEST_CASE("a gradient with any strides and offset comes back in its parameter's layout") {
  check_random_layouts<float>({kDLFloat, 32, 1});
  check_random_layouts<double>({kDLFloat, 64, 1});
  check_random_layouts<Half>({kDLFloat, 16, 1});
  check_random_layouts<BFloat16>({kDLBfloat, 16, 1});
}

TEST_CASE("null strides are row-major, and a byte offset also applies to the values") {
  run_threads(2, [](Threads end) {
    Floats values(7, static_cast<float>(end.rank()));
    DlpackModel model;
    model.append("w", Described(values.data(), {2, 3}, {}, 4).tensor);
    Reducer reducer(model, std::move(end), {.broadcast_parameters = true});
    const auto rank = static_cast<float>(reducer.rank());
    CHECK(values == Floats{rank, 0, 0, 0, 0, 0, 0});

    Floats given{1, 2, 3, 4, 5, 6};
    const Described gradient(given.data(), {2, 3}, rank == 0 ? Shape{} : Shape{1, 2});
    model.add(reducer, 0, DLManagedTensor{gradient.tensor, nullptr, nullptr});
    reducer.finish();
    CHECK(std::ranges::equal(reducer.gradient(0).as<float>(), Floats{1, 2.5, 4, 3, 4.5, 6}));
  });
}

TEST_CASE("ranks whose parameters lie differently in memory get an error, not a wrong mean") {
  run_threads(2, [](Threads end) {
    Floats values(4);
    DlpackModel model;
    model.append(
        "w", Described(values.data(), {2, 2}, end.rank() == 0 ? Shape{2, 1} : Shape{1, 2}).tensor);
    expect_error<MismatchError>([&] { const Reducer reducer(model, std::move(end)); },
                                {"axes 1, 0"});
  });
}

TEST_CASE("an exported gradient is null if absent, and outlives its reducer") {
  Floats values{1, 2};
  DlpackModel model;
  model.append("used", Described(values.data(), {2}).tensor);
  model.append("unused", Described(values.data(), {2}).tensor);
  model.append("empty", Described(nullptr, {3, 0}).tensor);
  DLManagedTensor* exported = nullptr;
  std::weak_ptr<const void> storage;
  {
    Reducer reducer(model, alone());
    model.add(reducer, 0, Described(values.data(), {2}).tensor);
    model.add(reducer, 2, Described(nullptr, {3, 0}, {7, 7}).tensor);
    reducer.finish();
    CHECK(model.gradient<DLManagedTensor>(reducer, 1) == nullptr);
    exported = model.gradient<DLManagedTensor>(reducer, 0);
    storage = reducer.storage(0);
  }
  REQUIRE_FALSE(storage.expired());
  CHECK(elements_of<float>(exported->dl_tensor) == values);
  exported->deleter(exported);
  CHECK(storage.expired());
}

TEST_CASE("a shard is exported with one dimension") {
  run_threads(2, [](Threads end) {
    Floats values{1, 2, 3, 4};
    const Described tensor(values.data(), {2, 2});
    DlpackModel model;
    model.append("w", tensor.tensor);
    Reducer reducer(model, std::move(end), {},
                    bucketing::Sharded{bucketing::BySize{}, bucketing::even_shards});
    model.add(reducer, 0, tensor.tensor);
    reducer.finish();
    const auto shard = owned(model.gradient<DLManagedTensor>(reducer, 0));
    CHECK(shard->dl_tensor.ndim == 1);
    CHECK(elements_of<float>(shard->dl_tensor) ==
          (reducer.rank() == 0 ? Floats{1, 2} : Floats{3, 4}));
  });
}

TEST_CASE("what cannot be represented is refused by name, and changes nothing") {
  Floats values(6, 1);
  DlpackModel model;
  model.append("w", Described(values.data(), {2, 3}).tensor);
  Reducer reducer(model, alone());

  const auto refused = [&](std::string_view cause, const std::function<void(DLTensor&)>& spoil) {
    Described bad(values.data(), {2, 3}, {3, 1});
    spoil(bad.tensor);
    CHECK(expect_error<UsageError>([&] { model.add(reducer, 0, bad.tensor); }, {"'w'", cause})
              .parameters() == Names{"w"});
    expect_error<UsageError>([&] { model.append("new", bad.tensor); }, {"'new'", cause});
  };
  refused("int32", [](DLTensor& t) { t.dtype.code = kDLInt; });
  refused("complex64", [](DLTensor& t) { t.dtype = {kDLComplex, 64, 1}; });
  refused("float32x4", [](DLTensor& t) { t.dtype.lanes = 4; });
  refused("8-bit code 10", [](DLTensor& t) { t.dtype = {10, 8, 1}; });
  refused("device type 10", [](DLTensor& t) { t.device.device_type = kDLROCM; });
  refused("on GPU 1, but the model is on the host", [](DLTensor& t) { t.device = {kDLCUDA, 1}; });
  refused("null pointer as its data", [](DLTensor& t) { t.data = nullptr; });
  refused("null pointer as its shape", [](DLTensor& t) { t.shape = nullptr; });
  refused("-1 dimensions", [](DLTensor& t) { t.ndim = -1; });
  refused("65 dimensions", [](DLTensor& t) { t.ndim = 65; });
  refused("negative extent", [](DLTensor& t) { t.shape[1] = -3; });
  refused("spans more", [](DLTensor& t) { t.shape[0] = t.shape[1] = std::int64_t{1} << 32U; });
  refused("spans more", [](DLTensor& t) { t.strides[0] = INT64_MIN; });
  refused("spans more", [](DLTensor& t) { t.byte_offset = UINT64_MAX; });

  for (const Shape& strides : {Shape{4, 1}, Shape{0, 1}, Shape{-3, 1}, Shape{1, 1}}) {
    expect_error<UsageError>(
        [&] { model.append("new", Described(values.data(), {2, 3}, strides).tensor); },
        {"'new'", "Make it contiguous"});
  }
  const Described transposed(values.data(), {3, 2});
  expect_error<UsageError>([&] { model.add(reducer, 0, transposed.tensor); },
                           {"[3, 2], not [2, 3]"});
  expect_error<UsageError>([&] { model.add(reducer, 1, transposed.tensor); }, {"no parameter 1"});
  model.append("after", transposed.tensor);
  expect_error<UsageError>([&] { model.add(reducer, 1, transposed.tensor); },
                           {"not in this reducer"});

  model.add(reducer, 0, Described(values.data(), {2, 3}).tensor);
  reducer.finish();
  CHECK(value_of(reducer, 0) == 1);
}

TEST_CASE("pinned memory is the host's, and managed memory is the GPU's") {
  float value = 0;
  Described scalar(&value, {});
  for (const DLDeviceType type : {kDLCUDAHost, kDLCUDAManaged}) {
    scalar.tensor.device.device_type = type;
    DlpackModel model;
    model.append("w", scalar.tensor);
    CHECK(model.begin()->memory == (type == kDLCUDAHost ? Memory::host : Memory::cuda));
  }
}

#ifdef EXPECT_VERSIONED_DLPACK
TEST_CASE("versioned tensors go in and out, and their flags and version are honoured") {
  Floats values{1, 2};
  const Described described(values.data(), {2});
  DLManagedTensorVersioned tensor{
      {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION + 1}, nullptr, nullptr, 0, described.tensor};
  DlpackModel model;
  model.append("writable", tensor);
  tensor.flags = DLPACK_FLAG_BITMASK_IS_COPIED;
  model.append("copied", tensor);
  tensor.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  model.append("read-only", tensor);
  CHECK(model.begin()[0].data == values.data());
  CHECK(model.begin()[1].data == nullptr);
  CHECK(model.begin()[2].data == nullptr);

  Reducer reducer(model, alone());
  model.add(reducer, 2, tensor);
  tensor.version.major = 2;
  expect_error<UsageError>([&] { model.add(reducer, 2, tensor); }, {"'read-only'", "version 2."});
  reducer.finish();
  const auto result = owned(model.gradient<DLManagedTensorVersioned>(reducer, 2));
  CHECK(result->version.major == DLPACK_MAJOR_VERSION);
  CHECK(result->flags == 0);
  CHECK(elements_of<float>(result->dl_tensor) == values);
}
#endif

}  // namespace dlpack_test
