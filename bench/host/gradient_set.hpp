#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "gradsync/core/parameter.hpp"
#include "gradsync/device/host/device.hpp"

namespace bench {

using namespace gradsync;

/// Reads a file of bench/gradient_sets: a name and its extents on each line.
inline std::vector<Parameter> read_set(const std::string& name, DType dtype = DType::f32) {
  const std::string path = GRADSYNC_GRADIENT_SETS "/" + name + ".txt";
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::vector<Parameter> parameters;
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line[0] == '#') continue;
    std::istringstream words(line);
    Parameter parameter{{}, {}, dtype};
    words >> parameter.name;
    for (std::int64_t extent = 0; words >> extent;) parameter.shape.push_back(extent);
    parameters.push_back(parameter);
  }
  return parameters;
}

inline void fill(View view, float value) {
  if (view.dtype == DType::bf16) {
    std::ranges::fill(view.as<BFloat16>(), BFloat16(value));
  } else {
    std::ranges::fill(view.as<float>(), value);
  }
}

/// One flat buffer with a tensor for each parameter. Baselines get the same huge pages as gradsync.
class Tensors {
 public:
  Tensors(const std::vector<Parameter>& parameters, DType dtype, float value) {
    std::size_t total = 0;
    for (const Parameter& parameter : parameters) total += parameter.count();
    memory_ = host_device().allocate(total * size_of(dtype));
    flat_ = View(memory_.get(), total, dtype);
    std::size_t offset = 0;
    for (const Parameter& parameter : parameters) {
      tensors_.push_back(flat_.slice(offset, parameter.count()));
      offset += parameter.count();
    }
    fill(flat_, value);
  }

  [[nodiscard]] View flat() const { return flat_; }
  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  View operator[](ParamId id) const { return tensors_[id]; }

 private:
  Buffer memory_;
  View flat_;
  std::vector<View> tensors_;
};

}  // namespace bench
