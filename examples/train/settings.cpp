#include "settings.hpp"

#include <charconv>
#include <cstddef>

#include "text.hpp"

namespace train {

const char* const usage = R"(usage: examples/run.sh [FLAG...]
Trains a byte-level language model on several ranks, and prints a sample of its text.

  --text FILE          what to learn (default: the repository's LICENSE)
  --ranks N            1 to 64 (default: 2); the global batch stays the same
  --steps S            optimizer steps (default: 200)
  --batch B            examples in a step, over all ranks: 64 to 65536 (default: 240)
  --backend NAME       threads (default), processes, gloo, mpi or nccl
  --no-shared-memory   with gloo or mpi: send every byte through that library
  --main-grad          bf16 weights and gradients, summed in fp32
  --wire NAME          fp32 (default), bf16 or int8
  --sharded            each rank keeps and updates only its shard of the optimizer
  --trace FILE         write a timeline of all ranks, for Perfetto
  --json               end with the results as one line of JSON
  --check              check the flags and files, and do not train
  --help               print this
)";

namespace {

Wire parse_wire(std::string_view name) {
  if (name == "fp32") return Wire::fp32;
  if (name == "bf16") return Wire::bf16;
  if (name == "int8") return Wire::int8;
  throw BadInput("--wire takes fp32, bf16 or int8, not " + quote(name) + ".");
}

void require_backend(std::string_view name, std::string_view own) {
  if (name != "threads" && name != "processes" && name != "gloo" && name != "mpi" &&
      name != "nccl") {
    throw BadInput("--backend takes threads, processes, gloo, mpi or nccl, not " + quote(name) +
                   ".");
  }
  if (name != own) {
    throw BadInput("this program has the backend " + quote(own) + ", not " + quote(name) +
                   ". Give examples/run.sh one --backend, and it starts the right program.");
  }
}

bool* switch_named(std::string_view flag, Settings& settings) {
  if (flag == "--main-grad") return &settings.main_grad;
  if (flag == "--sharded") return &settings.sharded;
  if (flag == "--json") return &settings.json;
  if (flag == "--check") return &settings.check;
  if (flag == "--help" || flag == "-h") return &settings.help;
  return nullptr;
}

}  // namespace

int parse_number(std::string_view what, std::string_view text, int least, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    throw BadInput(std::string(what) + " takes a whole number from " + std::to_string(least) +
                   " to " + std::to_string(most) + ", not " + quote(text) + ".");
  }
  return value;
}

// Not getopt_long: it accepts abbreviations, which run.sh would have to understand as well.
Settings parse_settings(std::span<char* const> arguments, std::string_view backend) {
  Settings settings;
  settings.text = TRAIN_DEFAULT_TEXT;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    const std::string_view flag = word.substr(0, word.find('='));
    const auto value = [&] {
      std::string_view text;
      if (flag != word) {
        text = word.substr(flag.size() + 1);
      } else if (i + 1 < arguments.size() &&
                 !std::string_view(arguments[i + 1]).starts_with("--")) {
        text = arguments[++i];
      }
      if (text.empty()) throw BadInput(std::string(flag) + " needs a value.");
      return text;
    };

    if (bool* on = switch_named(word, settings)) {
      *on = true;
    } else if (word == "--no-shared-memory") {
      if (backend != "mpi" && backend != "gloo")
        throw BadInput("--no-shared-memory needs --backend mpi or gloo.");
      settings.shared_memory = false;
    } else if (flag == "--text") {
      settings.text = value();
    } else if (flag == "--trace") {
      settings.trace = value();
    } else if (flag == "--ranks") {
      settings.ranks = parse_number(flag, value(), 1, most_ranks);
    } else if (flag == "--steps") {
      settings.steps = parse_number(flag, value(), 1, 100'000'000);
    } else if (flag == "--batch") {
      settings.batch = parse_number(flag, value(), most_ranks, 65536);
    } else if (flag == "--wire") {
      settings.wire = parse_wire(value());
    } else if (flag == "--backend") {
      require_backend(value(), backend);
    } else {
      throw BadInput(quote(word) + " is not a flag. --help lists them.");
    }
  }
  return settings;
}

}  // namespace train
