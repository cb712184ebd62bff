#include "tests/server/hub/mock_hub.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/system/sha256.h"

namespace bitsift::hub {
namespace {

MockServer::Request ReadRequest(const FileDescriptor& connection) {
  std::string text;
  std::array<char, 4096> buffer;
  while (!text.ends_with("\r\n\r\n")) {
    const ssize_t size = read(connection.get(), buffer.data(), buffer.size());
    if (size <= 0) break;
    text.append(buffer.data(), size);
  }
  const auto rest_of_line = [&text](const std::string& start) {
    const size_t at = text.find(start);
    if (at == std::string::npos) return std::string();
    return text.substr(at + start.size(), text.find('\r', at) - at - start.size());
  };
  MockServer::Request request = {.authorization = rest_of_line("Authorization: ")};
  std::istringstream(text) >> request.method >> request.path;
  std::istringstream range(rest_of_line("Range: bytes="));
  range >> request.range_start;
  if (int64_t last = 0; range.ignore() >> last) request.range_last = last;
  return request;
}

}  // namespace

MockServer::MockServer() : listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  if (bind(listener_.get(), generic, size) != 0 || listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), generic, &size) != 0) {
    throw std::runtime_error("cannot listen on the loopback interface");
  }
  url_ = absl::StrFormat("http://127.0.0.1:%d", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    while (true) {
      const FileDescriptor connection(accept(listener_.get(), nullptr, nullptr));
      if (!connection.is_open()) return;
      Answer(connection);
    }
  });
}

MockServer::~MockServer() {
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void MockServer::SetHandler(Handler handler) {
  const std::scoped_lock lock(mutex_);
  handler_ = std::move(handler);
}

std::vector<MockServer::Request> MockServer::TakeRequests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::Answer(const FileDescriptor& connection) {
  const Request request = ReadRequest(connection);
  Reply reply;
  {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(request);
    reply = handler_(request);
  }
  if (reply.is_silent) {
    ReadRequest(connection);
    return;
  }
  reply.headers.emplace("Content-Length", std::to_string(reply.body.size()));
  std::string text = absl::StrFormat("HTTP/1.1 %d Mock\r\nConnection: close\r\n", reply.status);
  for (const auto& [name, value] : reply.headers) {
    if (!value.empty()) text += absl::StrFormat("%s: %s\r\n", name, value);
  }
  text += "\r\n";
  if (request.method != "HEAD") text += reply.body;
  send(connection.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

MockServer::Reply MockModel::Serve(const MockServer::Request& request) const {
  if (request.path.starts_with("/api/models/owner/model/revision/")) {
    const std::string names = absl::StrJoin(files, ",", [](std::string* out, const auto& file) {
      absl::StrAppendFormat(out, R"({"rfilename":"%s"})", file.first);
    });
    return {.body = absl::StrFormat(R"({"sha":"%s","siblings":[%s]})", commit, names)};
  }
  constexpr std::string_view kStart = "/owner/model/resolve/";
  if (!request.path.starts_with(kStart)) return {.status = 401};
  const auto file = files.find(request.path.substr(request.path.find('/', kStart.size()) + 1));
  if (file == files.end()) {
    return {404, {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
  }
  const std::string& contents = file->second;
  if (request.range_start > 0 && request.range_start >= std::ssize(contents))
    return {.status = 416};
  MockServer::Reply reply = {
      .headers = {{"X-Repo-Commit", commit}, {"ETag", "W/\"" + EtagOf(contents) + "\""}},
      .body = contents.substr(request.range_start, request.range_last.value_or(contents.size()) +
                                                       1 - request.range_start),
  };
  if (request.range_start > 0 || request.range_last) {
    reply.status = 206;
    reply.headers["Content-Range"] =
        absl::StrFormat("bytes %d-%d/%d", request.range_start,
                        request.range_start + reply.body.size() - 1, contents.size());
  }
  return reply;
}

std::string EtagOf(const std::string& contents) {
  const std::string object = absl::StrFormat("blob %d%c%s", contents.size(), '\0', contents);
  Hasher hash("SHA1");
  hash.Add(std::as_bytes(std::span(object)));
  return std::move(hash).Finish();
}

}  // namespace bitsift::hub
