// One-click examples. An example is offered only if the model has its labels.

import { createCanvas } from "./canvas.js";
import { $, createElement } from "./dom.js";
import { INK_COLOR, SQUARE_PAD, WIDE_PAD, submitCanvas } from "./pad.js";
import { isLineModel, subscribe, updateState } from "./state.js";

// Pen strokes as SVG paths, each within GLYPH_SIZE.
const GLYPH_SIZE = { width: 70, height: 100 };
const GLYPH_PATHS = {
  0: "M37 6C12 8 6 60 16 84C26 104 54 94 59 56C62 26 54 6 33 9",
  2: "M12 26C16 2 54 0 54 28C54 52 24 74 11 92C28 88 46 91 61 89",
  3: "M13 16C34 -4 72 18 30 45C74 44 64 106 10 88",
  4: "M28 6C24 26 16 46 8 63L62 60M48 24C47 50 46 72 44 96",
  5: "M57 8L20 10L15 46C68 26 74 108 10 89",
  7: "M8 12C26 10 44 10 60 8C48 36 36 66 28 95",
  8: "M52 16C36 -6 -6 20 32 47C78 78 40 104 18 90C-4 70 48 44 53 18",
  ".": "M33 91L35 93",
  "-": "M14 54L54 52",
};
const DIGIT_EXAMPLES = [{ text: "7" }, { text: "3" }, { text: "5", isOnPaper: true }, { text: "42" }];
const LINE_EXAMPLES = [{ text: "2048" }, { text: "3.75" }, { text: "-40" }, { text: "58203", isOnPaper: true }];
// By preprocessing kind.
const IMAGE_EXAMPLES = { ink: DIGIT_EXAMPLES, sign: DIGIT_EXAMPLES, line: LINE_EXAMPLES, grey_line: LINE_EXAMPLES };
const TEXT_EXAMPLES = [
  { label: "positive", text: "A warm and funny film." },
  { label: "negative", text: "Not worth the long wait." },
  { label: "billing", text: "I was charged twice this month." },
];

function drawPaperBackground(context, { width, height }) {
  const gradient = context.createLinearGradient(0, 0, width, height);
  gradient.addColorStop(0, "#f1ebdc");
  gradient.addColorStop(1, "#a39d90");
  context.fillStyle = gradient;
  context.fillRect(0, 0, width, height);
  context.fillStyle = "#5878b044";
  for (let y = 70; y < height; y += 140) context.fillRect(0, y, width, 2);
}

function submitImageExample(padSize, { text, isOnPaper }) {
  const canvas = createCanvas(padSize.width, padSize.height);
  const context = canvas.getContext("2d");
  context.fillStyle = "#fff";
  context.fillRect(0, 0, padSize.width, padSize.height);
  if (isOnPaper) drawPaperBackground(context, padSize);
  const width = text.length * GLYPH_SIZE.width;
  const scale = Math.min(padSize.width / width, padSize.height / GLYPH_SIZE.height) * (isOnPaper ? 0.45 : 0.65);
  context.translate(padSize.width / 2, padSize.height / 2);
  context.rotate(isOnPaper ? -0.05 : 0);
  context.scale(scale, scale);
  context.translate(-width / 2, -GLYPH_SIZE.height / 2);
  const penStyle = isOnPaper
    ? { lineWidth: 5, strokeStyle: "#23368c" }
    : { lineWidth: padSize.penWidth / scale, strokeStyle: INK_COLOR };
  Object.assign(context, { ...penStyle, lineCap: "round", lineJoin: "round" });
  for (const character of text) {
    context.stroke(new Path2D(GLYPH_PATHS[character]));
    context.translate(GLYPH_SIZE.width, 0);
  }
  submitCanvas(canvas, !isOnPaper);
}

function listExamples(model) {
  const hasLabel = (label) => model.labels.includes(label);
  if (model.kind === "text") {
    return TEXT_EXAMPLES
      .filter(({ label }) => hasLabel(label))
      .map(({ text }) => ({ title: text, onclick: () => updateState({ text }) }));
  }
  return (IMAGE_EXAMPLES[model.preprocessing.kind] ?? [])
    .filter(({ text }) => [...text].every(hasLabel))
    .map((example) => ({
      title: example.isOnPaper ? `${example.text} on paper` : example.text,
      onclick: () => submitImageExample(isLineModel(model) ? WIDE_PAD : SQUARE_PAD, example),
    }));
}

export function initExamples() {
  subscribe(["model"], ({ model }) => {
    const buttons = (model ? listExamples(model) : []).map(({ title, onclick }) =>
      Object.assign(createElement("button", "", title), { onclick }),
    );
    $("examples").hidden = !buttons.length;
    $("examples").replaceChildren(createElement("span", "muted", "Try"), ...buttons);
  });
}
