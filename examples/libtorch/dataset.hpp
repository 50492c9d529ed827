#pragma once

// Reads Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT
// licence), in the gzipped IDX files in which it is published.

#include <torch/types.h>
#include <zlib.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

/// An IDX file of bytes: its count of items, each of the shape `item`.
inline torch::Tensor read_idx(const std::string& path, std::vector<std::int64_t> item) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), &gzclose);
  if (!file) {
    throw std::runtime_error("cannot open " + path + ". On Debian, install dataset-fashion-mnist.");
  }
  const auto require = [&](bool fact) {
    if (!fact) throw std::runtime_error(path + " is not a whole file of Fashion-MNIST.");
  };
  const auto big_endian = [&] {
    std::array<std::uint8_t, 4> bytes{};
    require(gzread(file.get(), bytes.data(), 4) == 4);
    std::int64_t number = 0;
    for (const std::uint8_t byte : bytes) number = (number * 256) + byte;
    return number;
  };
  constexpr std::int64_t of_bytes = 0x800;
  require(big_endian() == of_bytes + 1 + std::ssize(item));
  const std::int64_t count = big_endian();
  require(count > 0 && count <= 1'000'000);
  for (const std::int64_t extent : item) require(big_endian() == extent);
  item.insert(item.begin(), count);
  torch::Tensor values = torch::empty(item, torch::kByte);
  require(gzread(file.get(), values.data_ptr(), static_cast<unsigned>(values.numel())) ==
          values.numel());
  return values;
}

struct Dataset {
  /// `part` is "train" or "t10k".
  Dataset(const std::string& folder, const std::string& part)
      : images(read_idx(folder + "/" + part + "-images-idx3-ubyte.gz", {28, 28})),
        labels(read_idx(folder + "/" + part + "-labels-idx1-ubyte.gz", {}).to(torch::kLong)) {
    if (images.size(0) != size()) throw std::runtime_error(folder + " has unlabelled images.");
  }

  [[nodiscard]] std::int64_t size() const { return labels.size(0); }

  [[nodiscard]] torch::Tensor inputs(const torch::Tensor& chosen) const {
    return images.index_select(0, chosen).unsqueeze(1).to(torch::kFloat) / 255;
  }

  torch::Tensor images;
  torch::Tensor labels;
};

}  // namespace example
