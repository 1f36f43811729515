// DOM and formatting functions. String children become text nodes, so user text is never parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export const formatCount = (count) => count.toLocaleString("en");
export const formatPercent = (fraction) => `${(fraction * 100).toFixed(1)}%`;

// The server's offsets count code points, whereas String.slice counts UTF-16 units.
export function makeTextSlicer(text) {
  const codePoints = Array.from(text);
  return (start, end) => codePoints.slice(start, end).join("");
}
