// A blocking client of a bitsift server, whose callers need no gRPC header.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "bitsift/v1/admin.pb.h"
#include "bitsift/v1/inference.pb.h"
#include "clients/cpp/client_options.h"

namespace grpc {
class Channel;
}

namespace bitsift {

struct CallOptions {
  // For the whole call, a stream's last message included. The server stops working when it passes.
  std::optional<std::chrono::milliseconds> timeout;
};

// A reply that is being generated. Destroying it before its end cancels the call.
class ReplyStream {
 public:
  virtual ~ReplyStream() = default;

  // Waits for the next piece. Returns nothing once the call has ended, well or badly.
  virtual std::optional<v1::GenerateResponse> Next() = 0;

  // How the call ended, once Next has returned nothing.
  virtual absl::Status status() const = 0;

  // Ends the call with CANCELLED, unless it has ended already. Any thread may call it.
  virtual void Cancel() = 0;
};

// Adds the next piece to a reply, so that one message holds all of it.
void AppendPiece(const v1::GenerateResponse& piece, v1::GenerateResponse& reply);

// Whether HOST:PORT plainly names this machine.
bool IsLocalAddress(const std::string& address);

enum class Probe { kReadiness, kLiveness };

// Thread-safe. Errors have the server's code and message; where no server answers, calls fail
// with UNAVAILABLE, after ClientOptions::retries.
class Client {
 public:
  // `address` is HOST:PORT. The first call makes the connection.
  explicit Client(const std::string& address);
  // Over a channel that the caller has made, such as one to a server in the same process.
  // `retries` is as in ClientOptions.
  Client(const std::shared_ptr<grpc::Channel>& channel, int retries);
  Client(Client&&) noexcept;
  ~Client();

  // A client with TLS or a key. Fails on a key that no header can hold, and on half a key pair.
  static absl::StatusOr<Client> Create(const std::string& address, const ClientOptions& options);

  std::unique_ptr<ReplyStream> Generate(const v1::GenerateRequest& request,
                                        const CallOptions& options = {}) const;
  absl::StatusOr<v1::ScoreResponse> Score(const v1::ScoreRequest& request,
                                          const CallOptions& options = {}) const;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request,
                                                const CallOptions& options = {}) const;
  absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& request,
                                                    const CallOptions& options = {}) const;
  absl::StatusOr<v1::ListModelsResponse> ListModels(const CallOptions& options = {}) const;

  // Whether the server says yes, through gRPC's standard health service.
  absl::StatusOr<bool> CheckHealth(Probe probe, const CallOptions& options = {}) const;

  // A server without the admin service answers these with UNIMPLEMENTED.
  absl::StatusOr<v1::LoadModelResponse> LoadModel(const v1::LoadModelRequest& request,
                                                  const CallOptions& options = {}) const;
  absl::StatusOr<v1::UnloadModelResponse> UnloadModel(const v1::UnloadModelRequest& request,
                                                      const CallOptions& options = {}) const;

 private:
  struct Connection;

  Client(const std::string& address, const ClientOptions& options);

  std::unique_ptr<Connection> connection_;
};

}  // namespace bitsift
