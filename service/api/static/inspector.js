// The inspector: the selected cell's receptive field, and its layer's size and parameter formulas.

import { createOutline, renderInputImage } from "./canvas.js";
import { createElement, formatCount, makeTextSlicer } from "./dom.js";
import { isLineModel, isPhotoModel } from "./state.js";

const countElements = (shape) => shape.reduce((a, b) => a * b, 1);

function renderImageReceptiveField({ model }, layers, layer, [, y = 0, x = 0]) {
  let totalStride = 1; // both in input pixels
  let totalPadding = 0;
  for (const { stride = 1, padding = 0 } of layers.slice(0, layers.indexOf(layer) + 1)) {
    totalPadding += padding * totalStride;
    totalStride *= stride;
  }
  const canvas = renderInputImage(layers[0].values);
  const size = layer.receptive_field ?? canvas.width;
  if (isPhotoModel(model) && size < canvas.width) { // a stage has no stride or padding, so centre the field on the cell
    totalStride = canvas.width / layer.shape.at(-1);
    totalPadding = (size - totalStride) / 2;
  } else if (isPhotoModel(model)) {
    totalStride = 0;
  }
  // A line model's layer table describes only the horizontal axis.
  const { top, height, extent } = isLineModel(model)
    ? { top: 0, height: canvas.height, extent: `${size} input columns` }
    : { top: y * totalStride - totalPadding, height: size, extent: `${size} × ${size} input pixels` };
  const outline = createOutline(canvas, x * totalStride - totalPadding, top, size, height);
  const figure = createElement("div", "map", canvas, outline);
  figure.style.setProperty("--aspect", canvas.width / canvas.height);
  return { figure, extent };
}

// Return the token range that a cell depends on. For a max-pooled cell, that is its filter's argmax
// window, unless the text has several passages.
function getTokenRange({ passage }, layers, layer, index) {
  if (layer.receptive_field) return { first: index[layer.kernel ? 1 : 0], length: layer.receptive_field };
  const filters = layers
    .filter(({ kernel }) => kernel)
    .flatMap(({ values, kernel }) => values.map((activations) => ({ activations, kernel })));
  const filter = filters[index[0]];
  const hasSeveralPassages = layers[0].shape[0] > (passage ?? Infinity);
  if (layer.layer !== "pool" || !filter || hasSeveralPassages) return { first: 0, length: Infinity };
  return { first: filter.activations.indexOf(Math.max(...filter.activations)), length: filter.kernel };
}

function renderTextReceptiveField({ prediction, input, model }, layers, layer, index) {
  const { tokens } = prediction.explanation;
  const { first, length } = getTokenRange(model.architecture, layers, layer, index);
  const spans = tokens.slice(first, first + length);
  if (!spans.length) return { figure: "", extent: "only the padding of a short text" };
  const sliceText = makeTextSlicer(input.text);
  const [start] = spans[0];
  const [, end] = spans.at(-1);
  const mark = createElement("mark", "", sliceText(start, end));
  return {
    figure: createElement("p", "sentence", sliceText(0, start), mark, sliceText(end)),
    extent: `${spans.length} of ${tokens.length} tokens`,
  };
}

function renderFormulas({ input }, layers, layer) {
  if (!layer.kernel) return [];
  const inputShape = layers[input.text ? 0 : layers.indexOf(layer) - 1].shape;
  const inputSize = inputShape.at(input.text ? 0 : -1);
  const { kernel, stride, padding, parameters, shape } = layer;
  const substituted = `(${inputSize} + 2·${padding} − ${kernel}) ÷ ${stride} + 1 = ${shape.at(-1)}`;
  const paragraphs = [
    createElement("p", "", `${input.text ? "Length" : "Width"}: (n + 2p − k) ÷ s + 1\n= ${substituted}`),
    createElement("p", "muted", "n is the input size, p the padding, k the kernel size and s the stride."),
  ];
  if (!parameters) return paragraphs;
  const denseParameters = (countElements(inputShape) + 1) * countElements(shape);
  const savedParameters = Math.max(0, denseParameters - parameters);
  const comparison =
    `Its ${formatCount(parameters)} weights are shared by all positions. ` +
    `A dense layer would need ${formatCount(denseParameters)}, so sharing saves ${formatCount(savedParameters)}.`;
  return [...paragraphs, createElement("p", "", comparison)];
}

// `index` holds one coordinate per axis of `layer.values`.
export function renderCellDetails(result, layers, layer, index) {
  const activation = index.reduce((values, coordinate) => values[coordinate], layer.values);
  const displayIndex = layer.layer === "output" ? index.with(0, `“${result.model.labels[index[0]]}”`) : index;
  const renderReceptiveField = result.input.text ? renderTextReceptiveField : renderImageReceptiveField;
  const { figure, extent } = renderReceptiveField(result, layers, layer, index);
  const title = createElement("h3", "", `${layer.layer}[${displayIndex.join(", ")}] = ${activation.toFixed(3)}`);
  return [figure, title, createElement("p", "", `Receptive field: ${extent}.`), ...renderFormulas(result, layers, layer)];
}
