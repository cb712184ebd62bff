// Shows a turn, and says it in words for screen readers.

import {
  announce,
  element,
  fromTemplate,
  keepingEndInView,
  setText,
  updateChildren,
} from "./dom.js";
import {
  bytesReading,
  formatCount,
  formatDuration,
  formatPercent,
  NO_READING,
  showReading,
  speedReading,
} from "./format.js";
import { renderMarkdown } from "./markdown.js";
import { isOver } from "./turn.js";

const COPIED_MS = 1500;
// The difference between two replies' shares of guessed tokens that calls for a caveat.
const NOTABLE_SPECULATION = 0.05;

const titleOf = (turn, reply) => (reply.bits ? `${reply.bits} bits` : turn.model);

function remarkOn(reply) {
  if (reply.state === "failed") return reply.error;
  if (reply.state === "stopped") return "Stopped.";
  if (reply.state === "waiting") return "Runs next, so that each is timed alone.";
  if (reply.finishReason === "length") return "Cut off at the limit of tokens.";
  return reply.state === "done" && !reply.text.trim() ? "The model gave no answer." : "";
}

function countsOf({ usage, firstTokenMs, shared }) {
  if (!usage) return "";
  const cached = usage.prompt_tokens_details.cached_tokens;
  const counts = [
    formatCount(usage.completion_tokens, "token"),
    `first in ${formatDuration(firstTokenMs)}`,
    cached > 0 && `${cached} cached`,
    usage.accepted_draft_tokens > 0 && `${usage.accepted_draft_tokens} speculated`,
    shared && "ran beside other requests",
  ];
  // A line may break only between two counts.
  return counts
    .filter(Boolean)
    .map((count) => count.replaceAll(" ", "\u00a0"))
    .join(" · ");
}

// A reply that repeats itself is mostly guessed, and so looks fast whatever its weights.
function caveatOn(replies) {
  const shares = replies.map(({ usage }) => usage.accepted_draft_tokens / usage.completion_tokens);
  if (Math.abs(shares[0] - shares[1]) < NOTABLE_SPECULATION) return "";
  const guessed = shares.map(formatPercent).join(" and ");
  return ` That is not the weights alone: speculation gave ${guessed} of their tokens.`;
}

function verdictOn({ replies: [narrow, wide] }) {
  if (!narrow.bytesPerToken || !wide?.bytesPerToken) return "";
  const share = formatPercent(narrow.bytesPerToken / wide.bytesPerToken);
  const speedUp = narrow.speed / wide.speed;
  const facts = [
    `${narrow.bits} bits read ${share} of the bytes for each token`,
    Number.isFinite(speedUp) && `ran ${speedUp.toFixed(2)} times as fast`,
    narrow.text === wide.text && "gave the same text",
  ];
  return `${new Intl.ListFormat("en").format(facts.filter(Boolean))}.${caveatOn([narrow, wide])}`;
}

export function describeTurn(turn) {
  const describe = (reply) => `${titleOf(turn, reply)}: ${reply.text} ${remarkOn(reply)}`;
  return [...turn.replies.map(describe), verdictOn(turn)].join("\n");
}

async function copy(button, text) {
  await navigator.clipboard.writeText(text);
  announce("Copied.");
  const icon = button.querySelector("use");
  icon.setAttribute("href", "#check-icon");
  setTimeout(() => icon.setAttribute("href", "#copy-icon"), COPIED_MS);
}

// The bar is relative to the largest value among the turn's replies.
function showMeasure(node, value, all, reading) {
  showReading(node, value ? reading(value) : NO_READING);
  const share = value ? value / Math.max(...all.filter(Boolean)) : 0;
  node.style.setProperty("--share", share);
}

function showReasoning(node, reply) {
  node.hidden = !reply.reasoning.trim();
  const isThinking = !isOver(reply) && !reply.text;
  // It opens and closes by itself only when the thinking starts and ends.
  if (node.classList.contains("thinking") !== isThinking) node.open = isThinking;
  node.classList.toggle("thinking", isThinking);
  const tokens = reply.usage?.completion_tokens_details?.reasoning_tokens;
  const summary = tokens ? `Reasoning, ${formatCount(tokens, "token")}` : "Reasoning";
  setText(node.querySelector("summary"), isThinking ? "Thinking…" : summary);
  setText(node.querySelector("div"), reply.reasoning.trim());
}

function showReply(node, reply, turn) {
  const part = (selector) => node.querySelector(selector);
  node.dataset.state = reply.state;
  node.ariaBusy = String(!isOver(reply));
  showReasoning(part(".reasoning"), reply);
  const text = turn.isChat ? renderMarkdown(reply.text) : [element("p", [reply.text])];
  updateChildren(part(".text"), text);
  setText(part(".remark"), remarkOn(reply));
  setText(part(".counts"), countsOf(reply));
  const all = (measure) => turn.replies.map((one) => one[measure]);
  showMeasure(part(".speed"), reply.speed, all("speed"), speedReading);
  showMeasure(part(".bytes"), reply.bytesPerToken, all("bytesPerToken"), bytesReading);
}

export class TurnView {
  static #count = 0;
  #name = `turn-${TurnView.#count++}`;
  #turn;
  #replyNodes;
  node = fromTemplate("turn");

  constructor(turn, { onChoose, onAgain }) {
    this.#turn = turn;
    this.#replyNodes = turn.replies.map((reply, i) => this.#newReplyNode(reply, i, onChoose));
    this.node.classList.toggle("pair", turn.replies.length > 1);
    setText(this.node.querySelector(".prompt"), turn.prompt);
    this.node.querySelector(".replies").append(...this.#replyNodes);
    this.node.querySelector(".again").addEventListener("click", onAgain);
    this.update();
  }

  update() {
    const turn = this.#turn;
    for (const [i, node] of this.#replyNodes.entries()) {
      keepingEndInView(node.querySelector(".body"), () => showReply(node, turn.replies[i], turn));
    }
    setText(this.node.querySelector(".verdict"), verdictOn(turn));
    this.node.querySelector(".again").hidden = !turn.replies.every(isOver);
  }

  #newReplyNode(reply, index, onChoose) {
    const turn = this.#turn;
    const node = fromTemplate("reply");
    node.ariaLabel = titleOf(turn, reply);
    setText(node.querySelector("h2"), titleOf(turn, reply));
    if (reply.bits) node.dataset.bits = reply.bits;
    if (turn.replies.length > 1) node.querySelector(".body").tabIndex = 0;

    const choice = node.querySelector(".choose");
    choice.hidden = !turn.isChat || turn.replies.length === 1;
    Object.assign(choice.control, { name: this.#name, checked: index === turn.chosen });
    choice.addEventListener("change", () => onChoose(index));

    node.addEventListener("click", ({ target }) => {
      const button = target.closest(".copy");
      const code = button?.closest(".code")?.querySelector("code");
      if (button) copy(button, code?.textContent ?? reply.text);
    });
    return node;
  }
}
