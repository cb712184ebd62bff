#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "base/replaceable.h"
#include "base/system/log.h"
#include "server/serving/browser_guard.h"
#include "server/serving/calls/call_log.h"
#include "server/serving/calls/dispatcher.h"
#include "server/serving/calls/key_ledger.h"
#include "server/serving/calls/keys.h"
#include "server/serving/calls/live_calls.h"
#include "server/serving/health.h"
#include "server/serving/models/model_registry.h"

namespace bitsift::serving {

// What all the ports and services of a server share. Each part is thread-safe.
struct ServerState {
  explicit ServerState(Log& log, Keys keys = {}, const CallLimits& limits = {},
                       BrowserGuard browsers = {})
      : log(log), keys(std::move(keys)), browsers(std::move(browsers)), live_calls(limits) {}
  // Unlike gRPC, the HTTP port does not wait for its calls, and one may still be using a model.
  ~ServerState() {
    dispatcher.Abandon();
    dispatcher.AwaitPrepared();
  }

  Log& log;
  Replaceable<Keys> keys;
  KeyLedger key_ledger;
  std::atomic<bool> last_reload_worked = true;
  std::atomic<int64_t> evicted_connections = 0;
  const BrowserGuard browsers;
  Health health;
  CallLog call_log{log};
  LiveCalls live_calls;
  Dispatcher dispatcher;
  ModelRegistry models;  // last, so that the engines stop before what they call
};

}  // namespace bitsift::serving
