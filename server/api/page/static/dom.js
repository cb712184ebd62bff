// Strings enter the document only as text nodes. The server's Content-Security-Policy makes any
// other way, such as innerHTML, throw.

// A reader who has scrolled further than this from the end is left there.
const FOLLOW_WITHIN_PX = 32;

export const byId = (id) => document.getElementById(id);

export function element(tag, children = []) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  return node;
}

export function fromTemplate(name) {
  return document.importNode(byId(`${name}-template`).content.firstElementChild, true);
}

// Unchanged text is left alone, so that it stays selected and is not announced again.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Keeps the leading children that are unchanged, so that they can be selected while a reply grows.
export function updateChildren(parent, children) {
  let kept = 0;
  while (children[kept]?.isEqualNode(parent.childNodes[kept] ?? null)) kept++;
  while (parent.childNodes.length > kept) parent.lastChild.remove();
  for (const child of children.slice(kept)) parent.append(child);
}

export const scrollToEnd = (node) => node.scrollTo({ top: node.scrollHeight });

export function keepingEndInView(node, change) {
  const below = node.scrollHeight - node.scrollTop - node.clientHeight;
  change();
  if (below < FOLLOW_WITHIN_PX) scrollToEnd(node);
}

// Has screen readers say `text`.
export function announce(text) {
  byId("announcement").textContent = text;
}
