// The list of turns: it runs them one at a time, shows them, and keeps them over a reload.

import { announce, byId, keepingEndInView, scrollToEnd } from "./dom.js";
import { currentSettings } from "./settings.js";
import { storedTurns } from "./storage.js";
import { answer, isOver } from "./turn.js";
import { describeTurn, TurnView } from "./turn_view.js";

const scroller = byId("scroller");

// Events can come much faster than frames.
function oncePerFrame(draw) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
}

export class Conversation {
  #turns = storedTurns.load([]);
  #running = null; // the AbortController of the turn that is being answered
  #handlers;

  // `onChange` follows a change of `isEmpty` or `isBusy`. `onAgain` gets the last turn's prompt.
  constructor(handlers) {
    this.#handlers = handlers;
    for (const reply of this.#turns.flatMap((turn) => turn.replies)) {
      if (!isOver(reply)) reply.state = "stopped";
    }
    for (const turn of this.#turns) this.#show(turn);
    scrollToEnd(scroller);
    addEventListener("pagehide", () => this.#save());
  }

  get isEmpty() {
    return this.#turns.length === 0;
  }

  get isBusy() {
    return this.#running !== null;
  }

  async add(turn) {
    const earlierTurns = [...this.#turns];
    this.#turns.push(turn);
    const view = this.#show(turn);
    this.#running = new AbortController();
    this.#handlers.onChange();
    scrollToEnd(scroller);
    announce("Answering.");

    await answer(turn, {
      earlierTurns,
      settings: currentSettings(),
      signal: this.#running.signal,
      onChange: oncePerFrame(() => keepingEndInView(scroller, () => view.update())),
    });

    this.#running = null;
    this.#save();
    this.#handlers.onChange();
    // A live region would be read out token by token, so a reply is announced once, whole.
    if (this.#turns.includes(turn)) announce(describeTurn(turn));
  }

  replaceLast(turn) {
    this.#turns.pop();
    byId("transcript").lastElementChild.remove();
    return this.add(turn);
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    this.#turns = [];
    byId("transcript").replaceChildren();
    this.#save();
    this.#handlers.onChange();
    announce("New chat.");
  }

  #show(turn) {
    const view = new TurnView(turn, {
      onAgain: () => this.#handlers.onAgain(turn.prompt),
      onChoose: (index) => {
        turn.chosen = index;
      },
    });
    byId("transcript").append(view.node);
    return view;
  }

  #save() {
    storedTurns.save(this.#turns);
  }
}
