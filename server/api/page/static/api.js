// Calls to the server. Paths are relative to the page, and a call fails with an ApiError.

import { storedKey } from "./storage.js";

const QUICK_CALL_TIMEOUT_MS = 10_000;
const CONNECTION_LOST = "The connection was lost before the reply ended.";

export class ApiError extends Error {
  // `status` is HTTP's, if the server gave one.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = storedKey.load("");

export const currentKey = () => key;

export function setKey(value) {
  key = value;
  storedKey.save(value);
}

function explain({ message, code }) {
  switch (code) {
    case "invalid_api_key":
      return key ? "The server does not accept this API key." : "This server needs an API key.";
    case "origin_not_allowed":
      return `The server refuses calls from this address. Start it with --allow-origin ${location.origin}`;
    case "context_length_exceeded":
      return `Start a new chat, or send less: ${message}.`;
    case "not_serving":
      return `The server is not ready: ${message}.`;
    default:
      return `The server says: ${message}.`;
  }
}

async function call(path, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok) return response;
  // A proxy's own errors are not in OpenAI's format.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message
    ? explain(body.error)
    : `The server answered with HTTP status ${response.status}.`;
  throw new ApiError(message, response.status);
}

function get(path, signal) {
  const timeout = AbortSignal.timeout(QUICK_CALL_TIMEOUT_MS);
  return call(path, { signal: signal ? AbortSignal.any([signal, timeout]) : timeout });
}

export async function listModels() {
  const response = await get("v1/models");
  return (await response.json()).data;
}

// Gives each model's name its metrics, without their prefix. Null if there is no answer, which need
// not stop a chat: a gateway may keep /metrics to itself.
export async function readMetrics(signal) {
  const text = await get("metrics", signal)
    .then((response) => response.text())
    .catch(() => null);
  if (text === null) return null;
  const models = new Map();
  const series = /^bitsift_(\w+)\{model="((?:[^"\\]|\\.)*)"\} (\S+)$/gm;
  for (const [, metric, label, value] of text.matchAll(series)) {
    const name = label.replace(/\\(.)/g, (_, escaped) => (escaped === "n" ? "\n" : escaped));
    models.set(name, { ...models.get(name), [metric]: Number(value) });
  }
  return models;
}

// Yields the JSON of each server-sent event. Aborting closes the connection, which cancels the
// request.
export async function* streamEvents(path, request, signal) {
  const response = await call(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(request),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(CONNECTION_LOST);
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(explain(event.error));
      yield event;
    }
  }
}
