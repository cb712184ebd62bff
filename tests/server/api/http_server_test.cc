#include "server/api/transport/http/http_server.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <string>
#include <thread>

#include "base/system/file_descriptor.h"
#include "server/api/transport/listener.h"
#include "tests/server/api/read_to_end.h"
#include "tests/testing.h"

namespace bitsift::api {
namespace {

using ::testing::EndsWith;
using ::testing::HasSubstr;

TEST(ListenerTest, KnowsLoopback) {
  for (const char* host : {"127.0.0.1", "127.1.2.3", "::1", "localhost"})
    EXPECT_TRUE(IsLoopback({host})) << host;
  for (const char* host : {"0.0.0.0", "::", "192.0.2.1"}) EXPECT_FALSE(IsLoopback({host})) << host;
}

class HttpServerTest : public testing::Test {
 protected:
  void Start(HttpOptions options = {}) {
    options.address = {"127.0.0.1"};
    server_ = HttpServer::Start(options, [](const HttpRequestHead& request) {
                return HttpAnswer{.body = "<" + request.path + ">"};
              }).value();
  }

  FileDescriptor Send(const std::string& bytes) {
    FileDescriptor client(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in to = {AF_INET, htons(server_->address().port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&to), sizeof(to)), 0);
    EXPECT_EQ(write(client.get(), bytes.data(), bytes.size()), std::ssize(bytes));
    return client;
  }

  std::string Ask(const std::string& bytes) { return ReadToEnd(Send(bytes).get()); }

 private:
  std::unique_ptr<HttpServer> server_;
};

TEST_F(HttpServerTest, AnswersPipelinedRequestsInOrder) {
  Start();
  EXPECT_THAT(Ask("GET /a?x HTTP/1.1\r\n\r\nHEAD /b HTTP/1.1\r\n\r\nGET /c HTTP/1.0\r\n\r\n"),
              testing::MatchesRegex("HTTP[^<]*</a>HTTP[^<]*HTTP[^<]*</c>"));
}

TEST_F(HttpServerTest, NeverTakesABodyForARequest) {
  Start();
  EXPECT_THAT(Ask("POST /a HTTP/1.1\r\nContent-Length: 19\r\n\r\nGET /b HTTP/1.1\r\n\r\n"),
              EndsWith("</a>"));
}

TEST_F(HttpServerTest, RefusesNonsenseAndLargeHeaders) {
  Start();
  EXPECT_THAT(Ask("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"), HasSubstr("400 Bad Request"));
  std::string many;
  for (int i = 0; i < 3000; ++i) many += "a: b\r\n";
  for (const std::string& headers : {many, "a: " + std::string(20000, 'b') + "\r\n"}) {
    EXPECT_THAT(Ask("GET / HTTP/1.0\r\n" + headers + "\r\n"), HasSubstr("limit of 16 KiB"));
  }
}

TEST_F(HttpServerTest, DropsAClientThatNeverFinishes) {
  Start({.timeout = std::chrono::milliseconds(50)});
  EXPECT_EQ(Ask("GET / HT"), "");
}

TEST_F(HttpServerTest, IdleTimeDoesNotCountAgainstTheNextRequest) {
  constexpr std::chrono::milliseconds kTimeout(1500);
  Start({.timeout = kTimeout});
  const FileDescriptor client = Send("GET /first HTTP/1.1\r\n\r\n");
  for (const std::string_view part : {"GET /a HT", "TP/1.0\r\n\r\n"}) {
    std::this_thread::sleep_for(kTimeout * 0.55);
    send(client.get(), part.data(), part.size(), MSG_NOSIGNAL);
  }
  EXPECT_THAT(ReadToEnd(client.get()), EndsWith("</a>"));
}

}  // namespace
}  // namespace bitsift::api
