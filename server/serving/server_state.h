#pragma once

#include <utility>

#include "base/system/log.h"
#include "server/serving/browser_guard.h"
#include "server/serving/calls/call_log.h"
#include "server/serving/calls/dispatcher.h"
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
  ~ServerState() { dispatcher.AwaitPrepared(); }

  Log& log;
  const Keys keys;
  const BrowserGuard browsers;
  Health health;
  CallLog call_log{log};
  LiveCalls live_calls;
  Dispatcher dispatcher;
  ModelRegistry models;  // last, so that the engines stop before what they call
};

}  // namespace bitsift::serving
