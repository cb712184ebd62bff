#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/system/file_descriptor.h"

namespace bitsift::hub {

// An HTTP server on a free port of the loopback interface. It answers one request at a time.
class MockServer {
 public:
  struct Request {
    std::string method;
    std::string path;
    std::string authorization;
    int64_t range_start = 0;
    std::optional<int64_t> range_last;
  };

  struct Reply {
    int status = 200;
    // Content-Length is added unless it is here. A header with no value is not sent.
    std::map<std::string, std::string> headers;
    std::string body;
    bool is_silent = false;  // Sends nothing, until the client hangs up.
  };

  using Handler = std::function<Reply(const Request&)>;

  MockServer();
  ~MockServer();

  const std::string& url() const { return url_; }

  // `handler` runs on the server's thread.
  void SetHandler(Handler handler);

  // The requests since the last call.
  std::vector<Request> TakeRequests();

 private:
  void Answer(const FileDescriptor& connection);

  FileDescriptor listener_;
  std::string url_;
  std::mutex mutex_;  // Guards the next two.
  Handler handler_;
  std::vector<Request> requests_;
  std::thread thread_;
};

// The model "owner/model" at one commit, which is also its every branch.
struct MockModel {
  // Answers as the hub does for a small file, and lists them. ETags come from EtagOf().
  MockServer::Reply Serve(const MockServer::Request& request) const;

  std::string commit;
  std::map<std::string, std::string> files;
};

// The hash that Git gives a file.
std::string EtagOf(const std::string& contents);

}  // namespace bitsift::hub
