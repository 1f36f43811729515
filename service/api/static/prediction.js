// The prediction card: a status message, or the label with its probabilities and attribution.

import { renderTextAttribution } from "./attribution.js";
import { renderHeatmap, renderInputImage, renderOverlay } from "./canvas.js";
import { $, createElement, formatPercent } from "./dom.js";
import { describeError, isRetryable } from "./errors.js";
import { getInputTensor, isLineModel, isPhotoModel, selectModel, subscribe } from "./state.js";

const MAX_BAR_COUNT = 10;
const LINE_MODEL_NAME = "numbers"; // the shipped model for multi-digit input
const EMPTY_LABEL = "No number"; // a line model reads no characters in an image of letters
const UNCERTAIN_REASONS = {
  low_confidence: "the confidence is below the model's threshold.",
  unfamiliar: "the input is unlike the model's training data.",
  unknown_words: "too many words are outside the model's vocabulary.",
  several_marks: "the image has more characters or clutter than the model reads at once.",
  too_small: "the writing is too small to read reliably.",
  format_mismatch: "the likeliest reading does not fit the format. This is the likeliest one that does.",
};

function getStatusMessage({ selectedModel, image, status, pollError, requestError }) {
  const error = pollError ?? requestError;
  if (error?.status === 401) return { text: "Enter an API key above." };
  if (error?.code === "blank_picture" && image?.isDrawing) return { text: "Keep drawing." };
  if (error) return { text: describeError(error) + (pollError || isRetryable(error) ? " Retrying…" : ""), isError: true };
  if (!selectedModel) return { text: "Loading the models…" };
  const action = selectedModel.kind === "text" ? "type" : "draw";
  return { text: status === "idle" ? `The prediction appears as you ${action}.` : "" };
}

function renderStatus(state) {
  const { text, isError } = getStatusMessage(state);
  // Screen readers announce every assignment, even of the same text.
  if ($("message").textContent !== text) $("message").textContent = text;
  Object.assign($("message"), { hidden: !text, className: isError ? "error" : "muted" });
  document.body.dataset.status = state.status;
  $("prediction").ariaBusy = state.status === "pending";
}

function renderBar([label, probability]) {
  const percent = formatPercent(probability);
  const fill = createElement("div");
  fill.style.width = percent;
  const track = createElement("div", "track", fill);
  return createElement("li", "", createElement("span", "", label || EMPTY_LABEL), track, createElement("span", "muted", percent));
}

const renderFigure = (canvas, caption, className) =>
  createElement("figure", className, canvas, createElement("figcaption", "muted", caption));

function renderPhotoAttribution(prediction, preview) {
  const { box, saliency } = prediction.explanation;
  const photo = preview || renderInputImage(getInputTensor(prediction));
  const region = preview ? box : { left: 0, top: 0, width: photo.width, height: photo.height };
  const caption = "Class activation map: bright blue supports the label, red opposes it";
  return [renderFigure(renderOverlay(photo, region, saliency), caption, "overlay")];
}

function renderImageAttribution({ input, saliency }) {
  return [createElement(
    "div", "figures",
    renderFigure(renderInputImage(input), "The preprocessed input"),
    renderFigure(renderHeatmap(saliency), "Saliency: blue supports the label, red opposes it"),
  )];
}

function renderPrediction({ result, models, image, preview }) {
  $("summary").hidden = $("details").hidden = !result;
  $("uncertain").hidden = !result?.prediction.uncertain;
  if (!result) return;
  const { prediction, model, input } = result;
  const { label, confidence, explanation, uncertain_reason: reason } = prediction;
  $("label").textContent = label || EMPTY_LABEL;
  $("confidence").textContent = `${formatPercent(confidence)} · ${prediction.model} version ${prediction.version}`;
  $("reason").textContent = `Uncertain: ${UNCERTAIN_REASONS[reason] ?? `the model gives the reason “${reason}”.`}`;
  const hasLineModel = models.some(({ name }) => name === LINE_MODEL_NAME);
  $("select-line-model").hidden = reason !== "several_marks" || isLineModel(model) || !hasLineModel;
  // JavaScript orders integer-like keys first, so the server's order is lost.
  const ranked = Object.entries(prediction.probabilities).sort(([, a], [, b]) => b - a);
  $("bars").replaceChildren(...ranked.slice(0, MAX_BAR_COUNT).map(renderBar));
  const runnerUpLabel = ranked.find(([candidate]) => candidate !== label)?.[0];
  const show = (elements) => $("attribution").replaceChildren(...elements);
  if (input.text) show(renderTextAttribution(explanation, input.text, label, runnerUpLabel));
  else if (!isPhotoModel(model)) show(renderImageAttribution(explanation));
  else if (input === image) show(renderPhotoAttribution(prediction, preview)); // else `preview` is of a newer image
}

export function initPredictionView() {
  subscribe(["selectedModel", "status", "pollError", "requestError"], renderStatus);
  subscribe(["result", "models", "preview"], renderPrediction);
  $("select-line-model").textContent = `Read it with “${LINE_MODEL_NAME}”`;
  $("select-line-model").onclick = () => selectModel(LINE_MODEL_NAME);
}
