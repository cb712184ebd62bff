// A turn is a prompt and its replies: one, or one for each width of weights. Turns are plain data,
// so that they can be stored.

import { readMetrics, streamEvents } from "./api.js";

// Without a limit /v1/completions gives 16 tokens, and a base model seldom ends by itself.
const COMPLETION_TOKENS = 256;
// A first reply that repeats itself for ever would keep the second from starting.
const COMPARED_TOKENS = 1024;
// Over less time than this, a speed says more about the network than about the model.
const SHORTEST_TIMED_MS = 20;
const SAMPLING_SETTINGS = ["temperature", "top_k", "top_p", "min_p", "seed"];

// `widths` has each reply's weight_bits, or a null for a model that offers no choice.
export function newTurn(prompt, model, widths) {
  return {
    prompt,
    model: model.id,
    isChat: model.has_chat_template,
    // The reply that later turns build on.
    chosen: widths.length - 1,
    // `state` goes from waiting to running, and then to done, stopped or failed.
    replies: widths.map((bits) => ({ bits, state: "waiting", text: "", reasoning: "" })),
  };
}

export const isOver = (reply) => reply.state !== "waiting" && reply.state !== "running";

// A turn with no answer is left out, since many templates need the roles to alternate.
function messagesOf(turn) {
  const reply = [turn.replies[turn.chosen], ...turn.replies].find((one) => one.text);
  if (!turn.isChat || !reply) return [];
  return [
    { role: "user", content: turn.prompt },
    { role: "assistant", content: reply.text, reasoning_content: reply.reasoning || undefined },
  ];
}

// Makes two replies differ only by their weights. A seed alone would turn sampling on.
function sameDraws(settings) {
  if (!SAMPLING_SETTINGS.some((name) => name in settings)) return { temperature: 0 };
  return { seed: settings.seed ?? crypto.getRandomValues(new Uint32Array(1))[0] };
}

function defaultMaxTokens(turn) {
  if (!turn.isChat) return COMPLETION_TOKENS;
  return turn.replies.length > 1 ? COMPARED_TOKENS : undefined;
}

function requestFor(turn, earlierTurns, { system, reasoning_effort, ...sampling }) {
  const request = {
    max_tokens: defaultMaxTokens(turn),
    ...sampling,
    ...(turn.replies.length > 1 && sameDraws(sampling)),
    model: turn.model,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  if (!turn.isChat) return { ...request, prompt: turn.prompt };
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlierTurns.flatMap(messagesOf),
    { role: "user", content: turn.prompt },
  ];
  return { ...request, reasoning_effort, messages };
}

async function streamReply(reply, request, signal, onChange) {
  const path = request.messages ? "v1/chat/completions" : "v1/completions";
  const start = performance.now();
  let first = null;
  for await (const { choices, usage } of streamEvents(path, request, signal)) {
    reply.usage = usage;
    for (const choice of choices) {
      reply.text += choice.text ?? choice.delta.content ?? "";
      reply.reasoning += choice.delta?.reasoning_content ?? "";
      reply.finishReason = choice.finish_reason;

      const now = { time: performance.now(), tokens: usage.completion_tokens };
      first ??= now;
      reply.firstTokenMs = first.time - start;
      if (now.time - first.time >= SHORTEST_TIMED_MS) {
        reply.speed = (1000 * (now.tokens - first.tokens)) / (now.time - first.time);
      }
    }
    onChange();
  }
}

// The server counts bytes for a whole model, so they are a reply's own only if it ran alone.
function countBytes(reply, before, after) {
  if (!before || !after) return;
  const tokens = after.generated_tokens_total - before.generated_tokens_total;
  const wasBusy = before.requests_running + before.requests_waiting > 0;
  reply.shared = wasBusy || tokens !== reply.usage.completion_tokens;
  if (reply.shared) return;
  const bytes = after.weight_bytes_decoded_total - before.weight_bytes_decoded_total;
  reply.bytesPerToken = bytes / tokens;
}

// Fills in the turn's replies, and never fails. They run one after the other, since a step that
// had both would read all 8 bits.
export async function answer(turn, { earlierTurns, settings, signal, onChange }) {
  const request = requestFor(turn, earlierTurns, settings);
  const readCounters = async () => (await readMetrics(signal))?.get(turn.model);
  for (const reply of turn.replies) {
    try {
      signal.throwIfAborted();
      reply.state = "running";
      onChange();
      const before = await readCounters();
      await streamReply(
        reply,
        { ...request, weight_bits: reply.bits ?? undefined },
        signal,
        onChange,
      );
      countBytes(reply, before, await readCounters());
      reply.state = "done";
    } catch (error) {
      reply.state = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) reply.error = error.message;
    }
    onChange();
  }
}
