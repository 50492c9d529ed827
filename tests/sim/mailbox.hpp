#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <utility>

namespace sim {

/// What one rank brings to a collective: bytes under labels of one line.
using Letter = std::map<std::string, std::string>;

/// The simulated network. Letters stay in memory, or for processes, in GRADSYNC_SIM_FOLDER.
class Mailbox {
 public:
  void post(const std::string& name, Letter letter) {
    if (folder_ == nullptr) {
      letters_[name] = std::make_shared<Letter>(std::move(letter));
      return;
    }
    {
      std::ofstream file(path(name + ".draft"), std::ios::binary);
      for (const auto& [label, bytes] : letter)
        file << label << '\n' << bytes.size() << '\n' << bytes;
    }
    std::filesystem::rename(path(name + ".draft"), path(name));
  }

  [[nodiscard]] bool has(const std::string& name) const {
    return folder_ == nullptr ? letters_.contains(name) : std::filesystem::exists(path(name));
  }

  [[nodiscard]] std::shared_ptr<const Letter> read(const std::string& name) const {
    if (folder_ == nullptr) return letters_.at(name);
    auto letter = std::make_shared<Letter>();
    std::ifstream file(path(name), std::ios::binary);
    for (std::string label, size; std::getline(file, label) && std::getline(file, size);) {
      std::string& bytes = (*letter)[label];
      bytes.resize(std::stoul(size));
      file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
    }
    return letter;
  }

  void discard(const std::string& name) {
    letters_.erase(name);
    if (folder_ != nullptr) std::filesystem::remove(path(name));
  }

 private:
  [[nodiscard]] std::filesystem::path path(const std::string& name) const {
    return std::filesystem::path(folder_) / name;
  }

  const char* folder_ = std::getenv("GRADSYNC_SIM_FOLDER");
  std::map<std::string, std::shared_ptr<const Letter>> letters_;
};

}  // namespace sim
