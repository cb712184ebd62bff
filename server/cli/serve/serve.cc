#include "server/cli/serve/serve.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/system/hangup_watcher.h"
#include "base/system/signal_watcher.h"
#include "server/api/grpc_server.h"
#include "server/api/http_routes.h"
#include "server/cli/progress_display.h"
#include "server/cli/report.h"
#include "server/cli/serve/security.h"
#include "server/cli/serve/serve_report.h"
#include "server/cli/serve/served_models.h"
#include "server/serving/models/model_admin.h"

namespace bitsift::cli {
namespace {

void LogFailure(Log& log, const std::string& message) {
  log.Announce(LogLevel::kError, "failed", {{"message", message}}, FormatError(message));
}

// Why the server should stop: OK for a signal, or the device's fault. Thread-safe.
class StopCause {
 public:
  // The first fault is kept, even if it comes after a signal.
  void Report(const absl::Status& status) {
    const absl::MutexLock lock(&mutex_);
    reported_ = true;
    status_.Update(status);
  }

  absl::Status Await() {
    const absl::MutexLock lock(&mutex_, absl::Condition(&reported_));
    return status_;
  }

  absl::Status status() {
    const absl::MutexLock lock(&mutex_);
    return status_;
  }

  // Returns early if there is a fault.
  void Sleep(absl::Duration duration) {
    const auto failed = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !status_.ok(); };
    const absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&failed), duration);
  }

 private:
  absl::Mutex mutex_;
  bool reported_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

// Ends a process that cannot finish stopping, as when a disk or a device hangs.
class Watchdog {
 public:
  Watchdog(Log& log, StopCause& cause) : log_(log), cause_(cause) {}
  ~Watchdog() { stopped_.Notify(); }

  // Thread-safe. Only the first call counts.
  void Arm(absl::Duration expected) {
    constexpr absl::Duration kMargin = absl::Seconds(10);
    std::call_once(armed_, [&] {
      thread_ = std::jthread(std::bind_front(&Watchdog::Run, this, expected + kMargin));
    });
  }

 private:
  void Run(absl::Duration limit) {
    if (stopped_.WaitForNotificationWithTimeout(limit)) return;
    const absl::Status fault = cause_.status();
    LogFailure(log_, fault.ok() ? "the server did not stop in time: a step or a load is stuck"
                                : std::string(fault.message()));
    log_.Flush();
    std::_Exit(1);
  }

  Log& log_;
  StopCause& cause_;
  std::once_flag armed_;
  absl::Notification stopped_;
  std::jthread thread_;
};

// The usual soft limit of 1,024 is for programs that call select, and each client takes one.
void AllowAllDescriptors() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Each call may have a connection of its own. With the calls' reserve, they leave a quarter of the
// descriptors for probes and refusals.
int MostCalls(const ServeFlags& flags, int descriptors) {
  return std::min(flags.max_streams, descriptors / 5 * 3);
}

api::ConnectionLimit::Options ConnectionOptions(int descriptors, serving::ServerState& state) {
  // However many descriptors there are, each connection takes memory.
  constexpr int kUsualConnections = 32768;
  const int enough = std::max(kUsualConnections, 2 * state.live_calls.limits().calls);
  return {.descriptors = std::min(descriptors, enough),
          .busy_peers = [&state] { return state.live_calls.peers(); },
          .on_eviction = [&state] { ++state.evicted_connections; }};
}

absl::StatusOr<std::filesystem::path> AdminFolder(const ServeFlags& flags) {
  if (flags.admin_folder.empty()) return std::filesystem::path();
  std::error_code error;
  std::filesystem::path folder = std::filesystem::canonical(flags.admin_folder, error);
  if (is_directory(folder, error)) return folder;
  return Invalid("--admin-dir: there is no folder %s", flags.admin_folder);
}

// One run of `serve`, from its start to its stop.
class Serving {
 public:
  Serving(const ServeFlags& flags, const Security& security, int descriptors, Log& log)
      : flags_(flags),
        security_(security),
        log_(log),
        state_(log, security.keys, {.calls = MostCalls(flags, descriptors)}, security.browsers),
        connections_(ConnectionOptions(descriptors, state_)),
        loader_(state_.models, ToLoaderOptions(flags, std::bind_front(&Serving::OnFault, this)),
                LogOfLoader(flags, state_)) {
    if (security.tls) tls_.emplace(*security.tls);
  }

  absl::Status Run() {
    const SignalWatcher watcher({SIGINT, SIGTERM}, [this] { OnSignal(); });
    // With no file to read again, a server on a terminal ends with that, as other programs do.
    const SecurityFlags& given = flags_.security;
    std::optional<HangupWatcher> reloader;
    if (tls_ || given.user.file || given.admin.file || isatty(STDERR_FILENO) == 0)
      reloader.emplace([this] { Reload(); });
    RETURN_IF_ERROR(Start());
    const bool signalled = stop_.Await().ok();
    watchdog_.Arm(absl::Seconds(signalled ? flags_.drain_delay_seconds + flags_.grace_seconds : 0));
    if (signalled) {
      AnnounceStop();
      stop_.Sleep(absl::Seconds(flags_.drain_delay_seconds));
    }
    // A delay means that there is a balancer, and that it has had its time to ask for health.
    grpc_->Stop(absl::Seconds(flags_.grace_seconds), flags_.drain_delay_seconds > 0
                                                         ? api::GrpcServer::Closing::kFirst
                                                         : api::GrpcServer::Closing::kLast);
    // Lets replies over HTTP that were cut short say so.
    state_.live_calls.AwaitNone(absl::Now() + absl::Milliseconds(500));
    return stop_.Await();
  }

 private:
  absl::Status Start() {
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(const std::filesystem::path admin_folder, AdminFolder(flags_));
    RETURN_IF_ERROR(WithContext(StartHttp(), "--http"));
    RETURN_IF_ERROR(WithContext(api::CheckCanListen(flags_.grpc), "--grpc"));
    RETURN_IF_ERROR(LoadFirstModels());
    if (!admin_folder.empty()) {
      admin_.emplace(state_, admin_folder,
                     std::bind_front(&serving::ModelLoader::LoadLater, &loader_));
      LogRow(log_, "Admin", "models may be loaded from " + admin_folder.string());
    }
    state_.health.SetHasModels(!flags_.models.empty());
    const api::GrpcOptions options = {.address = flags_.grpc,
                                      .tls = tls_ ? &*tls_ : nullptr,
                                      .connections = &connections_,
                                      .admin = admin_ ? &*admin_ : nullptr,
                                      .accepts_compressed = flags_.compression};
    ASSIGN_OR_RETURN(grpc_, api::GrpcServer::Start(options, state_));
    state_.health.Advance(serving::Health::Phase::kServing);
    WarnIfOpen(log_, security_, "--grpc", grpc_->address());
    AnnounceReady(absl::Now() - start);
    log_.EndStart();
    return absl::OkStatus();
  }

  absl::Status LoadFirstModels() {
    ASSIGN_OR_RETURN(const std::vector<serving::LoadOrder> orders, ToLoadOrders(flags_));
    ProgressDisplay display;
    return loader_.LoadFirstModels(orders, log_.json() ? Progress() : display.AsProgress());
  }

  absl::Status StartHttp() {
    if (!flags_.http.address) return absl::OkStatus();
    // By default it gives way to gRPC, and to any other program.
    const bool is_grpc_port = flags_.http.address->port == flags_.grpc.port;
    if (!flags_.http.given && is_grpc_port) return absl::OkStatus();
    const api::HttpOptions options = {
        .address = *flags_.http.address,
        .tls = tls_ ? &*tls_ : nullptr,
        .connections = &connections_,
        .keep_alive_interval = std::chrono::ceil<std::chrono::milliseconds>(
            std::chrono::duration<double>(flags_.stream_keep_alive_seconds))};
    auto started =
        api::HttpServer::Start(options, std::bind_front(api::RouteHttp, std::ref(state_)));
    if (!flags_.http.given && absl::IsUnavailable(started.status())) {
      LogRow(log_, "No HTTP", absl::StrCat(started.status().message(), " (see --http)"));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(http_, std::move(started));
    LogRow(log_, "HTTP",
           absl::StrCat(security_.tls ? "https://" : "http://", http_->address().ToString(),
                        " has /livez, /readyz, /metrics, a chat page at / and the OpenAI and "
                        "Anthropic APIs at /v1"));
    WarnIfOpen(log_, security_, "--http", http_->address());
    return absl::OkStatus();
  }

  void AnnounceReady(absl::Duration taken) {
    const double seconds = absl::ToInt64Milliseconds(taken) / 1000.0;
    const std::string address = grpc_->address().ToString();
    const std::vector<serving::ModelRegistry::Lease> models = state_.models.List();
    log_.Announce(
        LogLevel::kInfo, "ready",
        {{"seconds", seconds},
         {"grpc", address},
         {"http", http_ ? http_->address().ToString() : ""}},
        absl::StrFormat("%sReady in %.2f s, listening on %s\n",
                        models.empty() ? "" : CallsToTry(flags_, *models[0], grpc_->address()),
                        seconds, address));
  }

  void AnnounceStop() {
    const double delay = flags_.drain_delay_seconds;
    log_.Announce(
        LogLevel::kInfo, "stopping",
        {{"drain_delay_seconds", delay}, {"grace_seconds", flags_.grace_seconds}},
        absl::StrFormat(
            "Stopping: %slive requests have %g s, or until a second signal\n",
            delay > 0 ? absl::StrFormat("new requests are taken for %g s; then ", delay) : "",
            flags_.grace_seconds));
  }

  // All or nothing, so that a new certificate is never served with the old one's key.
  void Reload() {
    const absl::StatusOr<Security> read = ReadSecurity(flags_);
    state_.last_reload_worked = read.ok();
    if (!read.ok()) {
      const std::string message =
          absl::StrCat(read.status().message(), "; the old keys and certificates stay in use");
      return log_.Event(LogLevel::kError, "reload_failed", {{"message", message}});
    }
    state_.keys.Set(read->keys);
    if (read->tls) tls_->Set(*read->tls);
    log_.Event(LogLevel::kInfo, "reloaded", {{"keys", static_cast<int64_t>(read->keys.size())}});
  }

  void OnSignal() {
    // There is nothing to finish, and a download resumes. As a container's first process, the
    // program would otherwise ignore the signal.
    if (state_.health.phase() == serving::Health::Phase::kStarting) {
      log_.Flush();
      std::_Exit(0);
    }
    state_.health.Advance(serving::Health::Phase::kStopping);
    stop_.Report(absl::OkStatus());
  }

  void OnFault(const absl::Status& fault) {
    state_.health.Advance(serving::Health::Phase::kFailed);
    state_.models.Abort(fault);
    state_.live_calls.StopAwaiting();
    stop_.Report(fault);
    // The main thread may be the one that is stuck, in a model's self-check.
    watchdog_.Arm(absl::ZeroDuration());
  }

  const ServeFlags& flags_;
  const Security& security_;
  Log& log_;
  StopCause stop_;
  Watchdog watchdog_{log_, stop_};  // before all that may be slow to stop
  serving::ServerState state_;
  api::ConnectionLimit connections_;
  std::optional<Replaceable<api::Tls>> tls_;
  serving::ModelLoader loader_;
  std::unique_ptr<api::HttpServer> http_;
  std::optional<serving::ModelAdmin> admin_;
  std::unique_ptr<api::GrpcServer> grpc_;
};

absl::Status Serve(const ServeFlags& flags, Log& log) {
  ASSIGN_OR_RETURN(const Security security, ReadSecurity(flags));
  if (!flags.unknown_variables.empty()) {
    LogWarning(
        log, "these variables stand for no flag: " + absl::StrJoin(flags.unknown_variables, ", "));
  }
  if (security.browsers.origins.contains("*") && !security.keys.guard(serving::Right::kUse)) {
    LogWarning(log, "--allow-origin is * and there is no key, so any web page can use this server");
  }
  ASSIGN_OR_RETURN(const int descriptors, api::ConnectionLimit::UsableDescriptors());
  if (const int calls = MostCalls(flags, descriptors); calls < flags.max_streams) {
    LogWarning(log,
               absl::StrFormat("the limit on open files lowers --max-streams to %d (see ulimit -n)",
                               calls));
  }
  return Serving(flags, security, descriptors, log).Run();
}

}  // namespace

absl::Status RunServe(const ServeFlags& flags) {
  // A log reader that goes away must not take the server with it.
  std::signal(SIGPIPE, SIG_IGN);
  AllowAllDescriptors();
  Log log(flags.log);
  const std::shared_ptr<void> capture = api::CaptureLibraryLogs(log);
  const absl::Status status = Serve(flags, log);
  if (status.ok()) return absl::OkStatus();
  LogFailure(log, std::string(status.message()));
  return {status.code(), ""};
}

}  // namespace bitsift::cli
