#include "base/status.h"
#include "base/utf8.h"
#include "clients/cpp/client.h"
#include "clients/cpp/commands.h"
#include "clients/cpp/connect.h"
#include "clients/cpp/replies.h"

namespace bitsift {
namespace {

// Prints the whole reply as one GenerateResponse, or nothing if it fails.
absl::Status PrintAsJson(ReplyStream& stream) {
  v1::GenerateResponse reply;
  while (const std::optional<v1::GenerateResponse> piece = stream.Next()) {
    AppendPiece(*piece, reply);
  }
  RETURN_IF_ERROR(stream.status());
  return PrintMessageAsJson(reply);
}

}  // namespace

absl::Status RunGenerate(const GenerateFlags& flags, const Client* local) {
  RETURN_IF_ERROR(CheckUtf8("the prompt", flags.prompt));
  ASSIGN_OR_RETURN(v1::GenerateRequest request, MakeRequest(flags.reply));
  request.set_logprobs(flags.logprobs);
  std::optional<Client> remote;
  if (local == nullptr) {
    ASSIGN_OR_RETURN(Client connected, Connect(flags.reply.server, flags.reply.access));
    remote.emplace(std::move(connected));
  }
  const Client& client = remote ? *remote : *local;
  ASSIGN_OR_RETURN(const v1::Model model, FindModel(client, flags.reply));

  // An instruct model that is given a bare question often ends its turn without a word.
  if (request.has_chat() || (model.has_chat_template() && !flags.raw)) {
    AddMessage("user", flags.prompt, request);
  } else {
    request.set_prompt(flags.prompt);
  }

  const std::unique_ptr<ReplyStream> stream = client.Generate(request);
  if (flags.json) return PrintAsJson(*stream);
  NoteIfContextFilled(PrintReply(*stream), model);
  return stream->status();
}

}  // namespace bitsift
