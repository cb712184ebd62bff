#include <unistd.h>

#include <csignal>
#include <iostream>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/system/signal_watcher.h"
#include "base/utf8.h"
#include "clients/cpp/client.h"
#include "clients/cpp/commands.h"
#include "clients/cpp/connect.h"
#include "clients/cpp/replies.h"

namespace bitsift {
namespace {

// The next line that is not blank, or why it is not text. Nothing at the end of the input.
std::optional<absl::StatusOr<std::string>> ReadTurn(bool interactive) {
  while (true) {
    if (interactive) absl::FPrintF(stderr, "\n> ");
    std::string line;
    for (char c = 0; std::cin.get(c) && c != '\n' && c != '\r';) line += c;
    if (line.empty() && !std::cin) return std::nullopt;
    absl::StatusOr<std::string> turn = DecodeText("the message", line);
    if (turn.ok()) absl::StripTrailingAsciiWhitespace(&*turn);
    if (!turn.ok() || !turn->empty()) return turn;
  }
}

// Prints the reply to `turn`, and adds both to `conversation`. Ctrl-C keeps as much of the reply as
// was printed. A turn that fails leaves the conversation as it was.
absl::Status TakeTurn(const Client& client, const v1::Model& model, const std::string& turn,
                      v1::GenerateRequest& conversation) {
  v1::GenerateRequest request = conversation;
  AddMessage("user", turn, request);

  const std::unique_ptr<ReplyStream> stream = client.Generate(request);
  const SignalWatcher watcher({SIGINT}, [&stream] { stream->Cancel(); });
  const v1::GenerateResponse reply = PrintReply(*stream);
  if (absl::IsCancelled(stream->status())) {
    absl::FPrintF(stderr, "(interrupted)\n");
    if (reply.text().empty()) return absl::OkStatus();
  } else {
    RETURN_IF_ERROR(stream->status());
  }
  NoteIfContextFilled(reply, model);
  AddMessage("assistant", reply.text(), request).set_reasoning(reply.reasoning());
  conversation = std::move(request);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunChat(const ReplyFlags& flags, const Client* local) {
  ASSIGN_OR_RETURN(const v1::GenerateRequest opening, MakeRequest(flags));
  std::optional<Client> remote;
  if (local == nullptr) {
    ASSIGN_OR_RETURN(Client connected, Connect(flags.server, flags.access));
    remote.emplace(std::move(connected));
  }
  const Client& client = remote ? *remote : *local;
  ASSIGN_OR_RETURN(const v1::Model model, FindModel(client, flags));
  if (!model.has_chat_template()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has no usable chat template; `bitsift generate` can continue a text with it",
        model.name()));
  }

  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) {
    absl::FPrintF(stderr, "Chatting with %s.\n", model.name());
    absl::FPrintF(stderr, "Ctrl-C stops a reply, /reset starts afresh, /exit or Ctrl-D leaves.\n");
  }
  v1::GenerateRequest conversation = opening;
  int failed_turns = 0;
  while (const auto line = ReadTurn(interactive)) {
    const std::string turn = line->value_or("");
    if (turn == "/exit") break;
    if (turn == "/reset") {
      conversation = opening;
    } else if (const absl::Status status =
                   line->ok() ? TakeTurn(client, model, turn, conversation) : line->status();
               !status.ok()) {
      absl::FPrintF(stderr, "error: %s (that turn is dropped; the rest is kept until /reset)\n",
                    status.message());
      ++failed_turns;
    }
  }
  // A person has seen the errors, but a script has only the exit status.
  if (interactive) absl::FPrintF(stderr, "\n");
  if (interactive || failed_turns == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat("%d of the turns failed", failed_turns));
}

}  // namespace bitsift
