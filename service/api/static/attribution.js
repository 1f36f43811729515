// Text attribution: marks each of the server's phrases in the text, and lists the most influential.

import { getMaxMagnitude } from "./canvas.js";
import { createElement, makeTextSlicer } from "./dom.js";

const MAX_PHRASE_COUNT = 4;
const MIN_RELATIVE_WEIGHT = 0.2; // of the largest weight, for a phrase to be listed

// In a long text every weight is small, so at least two significant digits are kept.
const formatMagnitude = new Intl.NumberFormat("en", {
  minimumFractionDigits: 2, maximumFractionDigits: 2, minimumSignificantDigits: 2, maximumSignificantDigits: 2, roundingPriority: "morePrecision",
}).format;

// Return [text, weight] pairs by descending magnitude. The weights of a repeated phrase are added.
function selectTopPhrases(phrases) {
  const totals = new Map();
  for (const { text, weight } of phrases) totals.set(text, (totals.get(text) ?? 0) + weight);
  const minWeight = MIN_RELATIVE_WEIGHT * getMaxMagnitude([...totals.values()]);
  const ranked = [...totals].sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  return ranked.filter(([, weight]) => Math.abs(weight) >= minWeight).slice(0, MAX_PHRASE_COUNT);
}

export function renderTextAttribution({ phrases }, text, label, runnerUpLabel) {
  const sliceText = makeTextSlicer(text);
  const maxWeight = getMaxMagnitude(phrases.map(({ weight }) => weight));
  const sentence = createElement("p", "sentence");
  let offset = 0;
  for (const { start, end, weight } of phrases.toSorted((a, b) => a.start - b.start)) {
    const mark = createElement("mark", "", sliceText(Math.max(start, offset), end));
    const opacity = (0.55 * Math.abs(weight)) / maxWeight;
    mark.style.background = `rgb(var(--${weight < 0 ? "negative" : "positive"}) / ${opacity})`;
    sentence.append(sliceText(offset, start), mark);
    offset = end;
  }
  sentence.append(sliceText(offset));
  const listItems = selectTopPhrases(phrases).map(([phrase, weight]) =>
    createElement("li", "", `${weight < 0 ? "−" : "+"}${formatMagnitude(Math.abs(weight))} “${phrase}”`),
  );
  return [
    createElement("h3", "", "Most influential phrases"),
    sentence,
    createElement("ul", "phrases", ...listItems),
    createElement("p", "muted", `Green (+) supports “${label}”, and red (−) “${runnerUpLabel}”, in log-odds.`),
  ];
}
