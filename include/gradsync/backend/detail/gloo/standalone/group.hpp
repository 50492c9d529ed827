#pragma once

#include <gloo/allreduce.h>
#include <gloo/alltoallv.h>
#include <gloo/broadcast.h>
#include <gloo/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/backend/detail/gloo/library.hpp"

namespace gradsync::detail {

/// A connected context of a Gloo that is a library of its own.
class StandaloneGroup final : public GlooGroup {
 public:
  explicit StandaloneGroup(std::shared_ptr<gloo::Context> context)
      : GlooGroup(context->rank, context->size), context_(std::move(context)) {}

  // The tags serve as slots, since those of Gloo's collectives have high bits set.
  GlooMessage send(const GlooMemory& memory, int peer, int tag) override {
    const auto message = std::make_shared<Message>(*context_, memory);
    message->buffer->send(peer, static_cast<std::uint64_t>(tag));
    return [message](std::optional<std::chrono::milliseconds> timeout) {
      message->buffer->waitSend(timeout.value_or(gloo::transport::kUnsetTimeout));
    };
  }
  GlooMessage receive(const GlooMemory& memory, int peer, int tag) override {
    const auto message = std::make_shared<Message>(*context_, memory);
    message->buffer->recv(peer, static_cast<std::uint64_t>(tag));
    return [message](std::optional<std::chrono::milliseconds> timeout) {
      message->buffer->waitRecv(timeout.value_or(gloo::transport::kUnsetTimeout));
    };
  }

  GlooWork all_to_all(const GlooMemory& out, Sizes sent, const GlooMemory& in, Sizes received,
                      Worker& worker) override {
    const auto call = std::make_shared<Call<gloo::AlltoallvOptions>>(context_, out, in);
    call->options.setInput(out.as<char>(), std::move(sent));
    call->options.setOutput(in.as<char>(), std::move(received));
    return start(call, worker, [](auto& options) { gloo::alltoallv(options); });
  }

  GlooWork broadcast(const GlooMemory& memory, int root, Worker& worker) override {
    const auto call = std::make_shared<Call<gloo::BroadcastOptions>>(context_, memory, memory);
    call->options.setOutput(memory.as<char>(), memory.bytes);
    call->options.setRoot(root);
    return start(call, worker, [](auto& options) { gloo::broadcast(options); });
  }

  GlooWork or_words(const GlooMemory& words, Worker& worker) override {
    using Word = std::uint64_t;
    const auto call = std::make_shared<Call<gloo::AllreduceOptions>>(context_, words, words);
    call->options.setOutput(words.as<Word>(), words.bytes / sizeof(Word));
    call->options.setReduceFunction([](void* to, const void* a, const void* b, std::size_t count) {
      for (std::size_t i = 0; i < count; ++i)
        static_cast<Word*>(to)[i] = static_cast<const Word*>(a)[i] | static_cast<const Word*>(b)[i];
    });
    return start(call, worker, [](auto& options) { gloo::allreduce(options); });
  }

 private:
  // In these two, Gloo's buffers are destroyed before the memory under them.
  struct Message {
    Message(gloo::Context& context, GlooMemory bytes)
        : memory(std::move(bytes)),
          buffer(context.createUnboundBuffer(memory.data.get(), memory.bytes)) {}

    GlooMemory memory;
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
  };

  template <class Options>
  struct Call {
    Call(const std::shared_ptr<gloo::Context>& context, GlooMemory from, GlooMemory to)
        : out(std::move(from)), in(std::move(to)), options(context) {}

    GlooMemory out;
    GlooMemory in;
    Options options;
    std::optional<std::string> failure;
  };

  template <class Options, class Run>
  GlooWork start(const std::shared_ptr<Call<Options>>& call, Worker& worker, Run run) {
    unfinished_ = call;
    worker.start([call = call.get(), run] {
      try {
        run(call->options);
      } catch (const std::exception& error) {
        call->failure = error.what();
      }
    });
    return {[&worker](Seconds limit) { return worker.wait_for(limit); },
            [this, call] {
              if (!call->failure) unfinished_.reset();
              return call->failure;
            }};
  }

  std::shared_ptr<gloo::Context> context_;
  /// A call that has failed stays. Gloo stops reading from a peer whose next message has lost its
  /// buffer, and that peer's notice would be stuck behind it.
  std::shared_ptr<void> unfinished_;
};

}  // namespace gradsync::detail
