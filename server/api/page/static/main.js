// Joins the parts of the page: the choice of model, the composer and the notices.

import { Conversation } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { Figures } from "./figures.js";
import { formatNumber } from "./format.js";
import { openSettings, setUpSettings } from "./settings.js";
import { storedModel, storedPrecision } from "./storage.js";
import { newTurn } from "./turn.js";
import { watchServer } from "./watch.js";

const NO_MODEL = "No model is loaded. This page carries on as soon as one is.";

const composer = byId("composer");
const prompt = byId("prompt");
const picker = byId("model");
const precision = composer.elements.namedItem("bits");
// On a touch screen Enter adds a line, and focus in the composer brings up a keyboard.
const isTouchScreen = matchMedia("(pointer: coarse)").matches;

let models = [];
let serverError = null;

const figures = new Figures();
const conversation = new Conversation({ onChange: render, onAgain: askAgain });

const currentModel = () => models.find((model) => model.id === picker.value);
const isNested = (model) => model.weight_bits.length > 1;
const canAsk = () => Boolean(currentModel()) && !serverError && !conversation.isBusy;

function turnFor(text) {
  const model = currentModel();
  if (!isNested(model)) return newTurn(text, model, [null]);
  const widths = precision.value === "both" ? model.weight_bits : [Number(precision.value)];
  return newTurn(text, model, widths);
}

function focusPrompt() {
  (isTouchScreen ? byId("scroller") : prompt).focus();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function send() {
  if (!canAsk() || !prompt.value.trim()) return;
  conversation.add(turnFor(prompt.value));
  prompt.value = "";
  fitPrompt();
}

function askAgain(text) {
  if (!canAsk()) return;
  conversation.replaceLast(turnFor(text));
  focusPrompt();
}

function renderModel(model) {
  const traits = model
    ? [isNested(model) ? "nested" : "single", model.has_chat_template ? "chat" : "completion"]
    : [];
  for (const node of document.querySelectorAll("[data-needs]")) {
    node.hidden = !traits.includes(node.dataset.needs);
  }
  picker.hidden = !model;
  const facts = model
    ? [model.format, model.device, `context ${formatNumber(model.max_model_len)}`]
    : [];
  setText(byId("model-facts"), facts.join(" · "));
  prompt.placeholder = traits.includes("completion") ? "Write a text to continue" : "Ask anything";
}

function render() {
  const model = currentModel();
  renderModel(model);
  byId("welcome").hidden = !model || !conversation.isEmpty;

  const notice = serverError?.message ?? (model ? "" : NO_MODEL);
  byId("notice").hidden = !notice;
  setText(byId("notice").querySelector("p"), notice);
  byId("enter-key").hidden = serverError?.status !== 401;

  // One button sends and stops, so that it keeps the focus.
  const button = byId("send");
  button.disabled = !conversation.isBusy && !canAsk();
  button.ariaLabel = conversation.isBusy ? "Stop" : "Send";
  button.querySelector("use").setAttribute("href", `#${button.ariaLabel.toLowerCase()}-icon`);
}

const restartWatch = watchServer({
  onModels(listed) {
    const previous = picker.value;
    models = listed;
    serverError = null;
    picker.replaceChildren(...models.map(({ id }) => new Option(id, id)));
    const wanted = [previous, storedModel.load("")].find((id) => models.some((m) => m.id === id));
    if (wanted) picker.value = wanted;
    if (picker.value !== previous) figures.clear();
    render();
  },
  onError(error) {
    serverError = error;
    render();
  },
  onMetrics(metrics) {
    byId("no-figures").hidden = Boolean(metrics || serverError);
    const ofModel = metrics?.get(picker.value);
    if (ofModel) figures.add(ofModel);
    else figures.clear();
  },
});

setUpSettings(restartWatch);
byId("open-settings").addEventListener("click", openSettings);
byId("enter-key").addEventListener("click", () => {
  // The dialog gives the focus back when it closes, and this button may be gone by then.
  focusPrompt();
  openSettings();
  byId("key").focus();
});

picker.addEventListener("change", () => {
  storedModel.save(picker.value);
  figures.clear();
  render();
});

precision.value = storedPrecision.load("both");
byId("precision").addEventListener("change", () => storedPrecision.save(precision.value));

byId("new-chat").addEventListener("click", () => {
  conversation.clear();
  focusPrompt();
});

for (const example of document.querySelectorAll(".examples button")) {
  example.addEventListener("click", () => {
    if (canAsk()) conversation.add(turnFor(example.textContent));
    focusPrompt();
  });
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (conversation.isBusy) conversation.stop();
  else send();
});

prompt.addEventListener("input", fitPrompt);
prompt.addEventListener("keydown", (event) => {
  // Safari reports the Enter that ends an input method's composition only by this key code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing || isTouchScreen) return;
  event.preventDefault();
  send();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("settings").open) conversation.stop();
});

// Browsers offer the clipboard only over TLS and on loopback.
document.body.classList.toggle("no-clipboard", !navigator.clipboard);
if (!isTouchScreen) prompt.focus();
