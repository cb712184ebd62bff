// The part of Markdown that chat models mostly write, as DOM nodes. HTML, links and images stay the
// text that the model wrote, so a reply can neither run nor fetch anything.

import { element, fromTemplate } from "./dom.js";

// Below this many lists and quotes, all is plain text.
const DEEPEST = 8;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)$/s;
const HEADING = /^(#{1,6}) (.*)/s;
const RULE = /^(?:-{3,}|\*{3,}) *$/;
const QUOTE = /^> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_ROW = /^ *\|/;
const TABLE_RULE = /^ *\|[ :|]*-[ :|-]*$/;
const CODE = /`([^`\n]+)`/;
// Each may hold the other. Asterisks beside a letter or a digit, as in 2*3*4, are no emphasis.
const STRONG = /(?<![\w*])\*\*(?!\s)((?:[^*\n]|\*[^*\n]+\*)+)(?<!\s)\*\*(?![\w*])/;
const EMPHASIS = /(?<![\w*])\*(?!\s)((?:[^*\n]|\*\*[^*\n]+\*\*)+)(?<!\s)\*(?![\w*])/;
const SPAN = new RegExp(`${CODE.source}|${STRONG.source}|${EMPHASIS.source}`, "g");

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, code, strong, emphasized] = match;
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", [code]));
    else nodes.push(element(strong ? "strong" : "em", spans(strong ?? emphasized)));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const isBlank = (line) => line.trim() === "";

class Lines {
  #lines;
  #next = 0;

  constructor(lines) {
    this.#lines = lines;
  }

  get done() {
    return this.#next >= this.#lines.length;
  }

  peek(ahead = 0) {
    return this.#lines[this.#next + ahead] ?? "";
  }

  take() {
    return this.#lines[this.#next++];
  }

  takeWhile(accepts) {
    const taken = [];
    while (!this.done && accepts(this.peek())) taken.push(this.take());
    return taken;
  }
}

// A block that is still streaming has no closing fence yet.
function readCode(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.take());
  const closes = (line) => line.trim().startsWith(fence) && /^(?:`+|~+)$/.test(line.trim());
  const code = lines.takeWhile((line) => !closes(line));
  lines.take();
  const node = fromTemplate("code");
  node.querySelector("span").append(language.trim());
  node.querySelector("code").append(code.map((line) => dedent(line, indent.length)).join("\n"));
  return node;
}

// The page's own headings take the first two levels.
function readHeading(lines) {
  const [, marks, text] = HEADING.exec(lines.take());
  return element(marks.length <= 2 ? "h3" : "h4", spans(text));
}

function readRule(lines) {
  lines.take();
  return element("hr");
}

function readQuote(lines, depth) {
  const quoted = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", blocks(quoted, depth + 1));
}

function readList(lines, depth) {
  const kindOf = (line) => ITEM.test(line) && (ITEM.exec(line)[2] ? "ol" : "ul");
  const kind = kindOf(lines.peek());
  const list = element(kind);
  while (kindOf(lines.peek()) === kind) {
    const [marker, indent, number] = ITEM.exec(lines.peek());
    const first = lines.take().slice(marker.length);
    const rest = lines.takeWhile((line) => isBlank(line) || indentOf(line) > indent.length);
    const content = [first, ...rest.map((line) => dedent(line, marker.length))];
    const item = element("li", blocks(content, depth + 1));
    if (number) item.value = Number(number);
    list.append(item);
  }
  return list;
}

function readTable(lines) {
  const row = (line, tag) => {
    const cells = line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
    const contentOf = (cell) => spans(cell.trim().replaceAll("\\|", "|"));
    return element(
      "tr",
      cells.map((cell) => element(tag, contentOf(cell))),
    );
  };
  const head = row(lines.take(), "th");
  lines.take();
  const body = lines.takeWhile((line) => TABLE_ROW.test(line)).map((line) => row(line, "td"));
  return element("table", [head, ...body]);
}

// The function that reads the next block, unless that is a paragraph.
function readerFor(lines) {
  const line = lines.peek();
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return readRule;
  if (QUOTE.test(line)) return readQuote;
  if (ITEM.test(line)) return readList;
  if (TABLE_ROW.test(line) && TABLE_RULE.test(lines.peek(1))) return readTable;
  return null;
}

function readParagraph(lines) {
  const text = lines.takeWhile((line) => !isBlank(line) && !readerFor(lines));
  return element("p", spans(text.join("\n")));
}

function blocks(texts, depth) {
  if (depth > DEEPEST) return [element("p", [texts.join("\n")])];
  const lines = new Lines(texts);
  const nodes = [];
  for (lines.takeWhile(isBlank); !lines.done; lines.takeWhile(isBlank)) {
    nodes.push((readerFor(lines) ?? readParagraph)(lines, depth));
  }
  return nodes;
}

export const renderMarkdown = (text) => blocks(text.split(/\r?\n/), 0);
