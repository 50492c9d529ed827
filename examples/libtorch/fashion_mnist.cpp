// Trains a small CNN on Fashion-MNIST for one epoch, with one process for each rank and no Python.
//
//   fashion_mnist RANK RANKS MEETING_FILE [DATA_FOLDER]

#include <ATen/Parallel.h>
#include <torch/nn/modules.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstdint>
#include <exception>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "dataset.hpp"
#include "gradsync/adapters/torch.hpp"
#include "gradsync/backend/c10d.hpp"
#include "gradsync/backend/shared_memory.hpp"

namespace {

namespace nn = torch::nn;

nn::Sequential make_model() {
  return nn::Sequential(nn::Conv2d(1, 16, 3), nn::MaxPool2d(2), nn::BatchNorm2d(16), nn::ReLU(),
                        nn::Conv2d(16, 32, 3), nn::MaxPool2d(2), nn::BatchNorm2d(32), nn::ReLU(),
                        nn::Flatten(), nn::Linear(800, 10));
}

double accuracy(nn::Sequential& model, const example::Dataset& data) {
  const torch::NoGradGuard no_graph;
  model->eval();
  std::int64_t right = 0;
  for (const torch::Tensor& chosen : torch::arange(data.size()).split(250)) {
    const torch::Tensor guesses = model->forward(data.inputs(chosen)).argmax(1);
    right += guesses.eq(data.labels.index_select(0, chosen)).sum().item<std::int64_t>();
  }
  return static_cast<double>(right) / static_cast<double>(data.size());
}

void train(int rank, int ranks, const std::string& meeting_file, const std::string& folder) {
  const example::Dataset data(folder, "train");
  const auto store = c10::make_intrusive<c10d::FileStore>(meeting_file, ranks);
  const auto group = c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, rank, ranks, c10d::ProcessGroupGloo::Options::create_default());

  torch::manual_seed(0);  // the ranks shuffle alike, and take turns at the batches
  const std::vector<torch::Tensor> batches = torch::randperm(data.size(), torch::kLong).split(32);
  torch::manual_seed(rank);
  nn::Sequential model = make_model();

  gradsync::backend::SharedMemory backend(gradsync::backend::C10d(group, store));
  gradsync::TorchReducer reducer(*model, std::move(backend));
  torch::optim::Adam optimizer(model->parameters(), 2e-3);
  for (std::size_t b = rank; b < batches.size(); b += ranks) {
    optimizer.zero_grad();
    const torch::Tensor scores = model->forward(data.inputs(batches[b]));
    torch::cross_entropy_loss(scores, data.labels.index_select(0, batches[b])).backward();
    optimizer.step();
  }
  if (rank == 0) std::cout << reducer.explain();
  reducer.join();  // the batches do not divide evenly among the ranks

  std::cout << "rank " + std::to_string(rank) + ": test accuracy " +
                   std::to_string(accuracy(model, {folder, "t10k"})) + "\n";
}

int number(const std::string& text) {
  const bool digits = text.find_first_not_of("0123456789") == std::string::npos;
  return digits && !text.empty() && text.size() < 6 ? std::stoi(text) : -1;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3 || words.size() > 4 || number(words[0]) < 0 ||
      number(words[0]) >= number(words[1])) {
    std::cerr << "usage: fashion_mnist RANK RANKS MEETING_FILE [DATA_FOLDER]\n"
                 "RANK counts from 0. The ranks meet through a file that does not exist yet.\n";
    return 2;
  }
  try {
    at::set_num_threads(1);
    train(number(words[0]), number(words[1]), words[2],
          words.size() == 4 ? words[3] : "/usr/share/datasets/fashion-mnist");
  } catch (const std::exception& error) {
    std::cerr << "fashion_mnist: " << error.what() << '\n';
    return 1;
  }
}
