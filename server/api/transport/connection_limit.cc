#include "server/api/transport/connection_limit.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/status.h"
#include "base/system/file_descriptor.h"
#include "server/api/transport/listen_address.h"

namespace bitsift::api {
namespace {

ino_t InodeOf(int descriptor) {
  struct stat status = {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

FileDescriptor Duplicate(int descriptor) {
  return FileDescriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
}

std::string PeerOf(int socket) {
  sockaddr_in6 peer = {};
  auto* any = reinterpret_cast<sockaddr*>(&peer);
  socklen_t size = sizeof(peer);
  std::array<char, NI_MAXHOST> host = {};
  if (getpeername(socket, any, &size) != 0 ||
      getnameinfo(any, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return "";
  }
  // Both families keep the port in the same place.
  return ListenAddress{host.data(), ntohs(peer.sin6_port)}.ToString();
}

// The greater goes first: any that has been silent both ways, by how long, and then any whose
// client keeps sending though it has long had no answer. Nothing for one that is in use.
std::optional<std::pair<bool, uint32_t>> IdlenessOf(int socket) {
  // Long enough for a request that has been read to become a call.
  constexpr uint32_t kLeastSilenceMs = 20;
  constexpr uint32_t kLeastUnansweredMs = 500;
  int unread = 0;
  tcp_info info = {};
  socklen_t size = sizeof(info);
  if (ioctl(socket, SIOCINQ, &unread) != 0 || unread > 0 ||
      getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) {
    return std::nullopt;
  }
  const uint32_t silence = std::min(info.tcpi_last_data_recv, info.tcpi_last_data_sent);
  if (silence >= kLeastSilenceMs) return std::pair(true, silence);
  if (info.tcpi_last_data_sent < kLeastUnansweredMs) return std::nullopt;
  return std::pair(false, info.tcpi_last_data_sent);
}

}  // namespace

absl::StatusOr<int> ConnectionLimit::UsableDescriptors() {
  constexpr int64_t kSpare = 64;  // for loading models, and reading keys again
  constexpr int64_t kLeast = 128;
  const int64_t limit = sysconf(_SC_OPEN_MAX);
  if (limit >= kLeast) return static_cast<int>(std::min<int64_t>(limit - kSpare, INT32_MAX));
  return absl::FailedPreconditionError(absl::StrFormat(
      "the limit on open files is %d, and a server needs at least %d (see ulimit -n)", limit,
      kLeast));
}

bool ConnectionLimit::MakeRoom(int listening) {
  // A new descriptor has the lowest number that is free, so all below it are in use.
  const int lowest_free = Duplicate(listening).get();
  if (lowest_free >= 0 && lowest_free < options_.descriptors) return true;
  EvictIdle();
  return false;
}

void ConnectionLimit::Add(int socket) {
  const MutexLock lock(mutex_);
  if (std::ssize(connections_) <= socket) connections_.resize(socket + 1);
  connections_[socket] = {InodeOf(socket), std::chrono::steady_clock::now()};
}

// Looking at them all takes a while, so the idlest eighth go at once.
void ConnectionLimit::EvictIdle() {
  const std::set<std::string> busy = options_.busy_peers();
  const auto accepted_by = std::chrono::steady_clock::now() - options_.least_age;
  const MutexLock lock(mutex_);
  std::vector<std::pair<std::pair<bool, uint32_t>, int>> idle;
  for (int socket = 0; socket < std::ssize(connections_); ++socket) {
    const Connection& connection = connections_[socket];
    if (connection.inode == 0 || connection.accepted > accepted_by) continue;
    const auto idleness = IdlenessOf(socket);
    if (idleness && !busy.contains(PeerOf(socket))) idle.emplace_back(*idleness, socket);
  }
  std::ranges::sort(idle, std::greater());
  idle.resize(std::min(idle.size(), connections_.size() / 8 + 1));
  for (const auto& [idleness, socket] : idle) {
    // Unlike the original, the copy cannot come to be another file between the two calls.
    const FileDescriptor copy = Duplicate(socket);
    if (InodeOf(copy.get()) != std::exchange(connections_[socket].inode, 0)) continue;
    shutdown(copy.get(), SHUT_RD);
    if (options_.on_eviction) options_.on_eviction();
  }
}

}  // namespace bitsift::api
