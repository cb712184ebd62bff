// Streams a reply from a server: generate HOST:PORT PROMPT

#include <iostream>

#include "clients/cpp/client.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: generate HOST:PORT PROMPT\n";
    return 2;
  }
  const bitsift::Client client(argv[1]);
  bitsift::v1::GenerateRequest request;
  request.set_prompt(argv[2]);
  request.set_max_tokens(32);
  const auto stream = client.Generate(request, {.timeout = std::chrono::seconds(60)});
  while (const auto piece = stream->Next()) std::cout << piece->text() << std::flush;
  if (stream->status().ok()) return 0;
  std::cerr << stream->status() << '\n';
  return 1;
}
