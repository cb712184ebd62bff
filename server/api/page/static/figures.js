// The live figures of one model, from successive readings of /metrics.

import { byId, fromTemplate, setText } from "./dom.js";
import {
  bytesReading,
  formatNumber,
  formatPercent,
  NO_READING,
  showReading,
  speedReading,
} from "./format.js";

// The width of a chart's viewBox.
const HISTORY_LENGTH = 30;

// `value` takes the model's metrics and the rate of each since the reading before. Where it is not
// finite, the figure keeps its last reading. A chart's top is at least `scale`.
const FIGURES = [
  {
    name: "Speed",
    value: (_, rate) => rate("generated_tokens_total"),
    reading: speedReading,
    detail: (now) => `${formatNumber(now.generated_tokens_total)} generated in all`,
    scale: 1,
  },
  {
    name: "Read per token",
    value: (_, rate) => rate("weight_bytes_decoded_total") / rate("generated_tokens_total"),
    reading: bytesReading,
    detail: (now) => `${bytesReading(now.weight_bytes_decoded_total).join(" ")} of weights in all`,
    scale: 1,
  },
  {
    name: "Queue",
    value: (now) => now.requests_waiting,
    reading: (count) => [formatNumber(count), "waiting"],
    detail: (now) => `${formatNumber(now.requests_running)} running`,
    scale: 4,
  },
  {
    name: "KV cache",
    value: (now) => now.kv_cache_usage_ratio + now.kv_cache_evictable_ratio,
    reading: (ratio) => [`${formatNumber(100 * ratio)}%`, "full"],
    detail: (now) =>
      `${formatPercent(now.prefix_cache_hit_tokens_total / (now.prompt_tokens_total || 1))} of prompt tokens reused`,
    scale: 0.05,
  },
];

// A bar for each value, with the newest at the right.
function chartPath(history, scale) {
  const top = Math.max(scale, ...history);
  const first = HISTORY_LENGTH - history.length;
  return history.map((value, i) => `M${first + i} 1v${-value / top}h0.7V1z`).join("");
}

export class Figures {
  #views = FIGURES.map((figure) => ({ figure, node: fromTemplate("figure"), history: [] }));
  #last = null;

  constructor() {
    for (const { figure, node } of this.#views) {
      setText(node.querySelector("dt"), figure.name);
      byId("figures").querySelector("dl").append(node);
    }
    this.clear();
  }

  clear() {
    this.#last = null;
    for (const view of this.#views) {
      view.history = [];
      showReading(view.node, NO_READING);
      setText(view.node.querySelector(".detail"), "");
      view.node.querySelector("path").removeAttribute("d");
    }
  }

  add(now) {
    // The counters restart when a model is replaced.
    if (now.steps_total < this.#last?.metrics.steps_total) this.clear();
    const last = this.#last;
    const time = performance.now();
    this.#last = { metrics: now, time };
    const rate = (name) =>
      last ? ((now[name] - last.metrics[name]) / (time - last.time)) * 1000 : 0;

    for (const view of this.#views) {
      const { figure, node } = view;
      const value = figure.value(now, rate);
      const isKnown = Number.isFinite(value);
      if (isKnown) showReading(node, figure.reading(value));
      setText(node.querySelector(".detail"), figure.detail(now));
      view.history = [...view.history, isKnown ? value : 0].slice(-HISTORY_LENGTH);
      node.querySelector("path").setAttribute("d", chartPath(view.history, figure.scale));
    }
  }
}
