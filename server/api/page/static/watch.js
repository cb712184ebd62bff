// Follows the server while the page is visible: its metrics, its models, and whether it answers.

import { listModels, readMetrics } from "./api.js";

const POLL_INTERVAL_MS = 1000;

// Changes when a model is loaded, unloaded, or replaced by one of another size.
function fingerprintOf(metrics) {
  if (!metrics) return "unknown";
  return JSON.stringify([...metrics].map(([name, one]) => [name, one.model_memory_bytes]));
}

// Returns a function that starts afresh, as is needed after a change of key.
export function watchServer({ onMetrics, onModels, onError }) {
  let timer;
  let latestPoll = 0;
  // Each call to /v1/models is a line in the server's log, so the list is read only after a change.
  let listedFor = null;

  async function poll() {
    clearTimeout(timer);
    const thisPoll = ++latestPoll;
    const metrics = await readMetrics();
    const fingerprint = fingerprintOf(metrics);
    const listing = fingerprint === listedFor ? null : await listModels().catch((error) => error);
    if (thisPoll !== latestPoll) return;

    if (listing instanceof Error) {
      listedFor = null;
      onError(listing);
    } else if (listing) {
      listedFor = fingerprint;
      onModels(listing);
    }
    onMetrics(metrics);
    const needsKey = listing?.status === 401;
    if (!needsKey && !document.hidden) timer = setTimeout(poll, POLL_INTERVAL_MS);
  }

  function restart() {
    listedFor = null;
    poll();
  }

  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) poll();
  });
  poll();
  return restart;
}
