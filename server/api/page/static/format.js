// A reading is a number as text, and its unit.

export const NO_READING = ["–", ""];

export function formatNumber(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export const formatPercent = (ratio) => `${Math.round(100 * ratio)}%`;

export function formatDuration(milliseconds) {
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  return `${formatNumber(milliseconds / 1000)} s`;
}

export const speedReading = (speed) => [formatNumber(speed), "tok/s"];

export function bytesReading(bytes) {
  const units = ["B", "KiB", "MiB", "GiB"];
  const power = units.findLastIndex((_, i) => i === 0 || bytes >= 1024 ** i);
  return [formatNumber(bytes / 1024 ** power), units[power]];
}

export function showReading(node, [number, unit]) {
  node.querySelector("b").textContent = number;
  node.querySelector("span").textContent = unit;
}
