// Renders each layer's feature maps. The pointer or the arrow keys select a cell for the inspector.

import { MAX_FEATURE_MAP_TEXT_LENGTH } from "./api.js";
import { createOutline, getMaxMagnitude, renderHeatmap } from "./canvas.js";
import { $, createElement, formatCount } from "./dom.js";
import { renderCellDetails } from "./inspector.js";
import { isPhotoModel, state, subscribe, updateState } from "./state.js";

const KEY_OFFSETS = { ArrowLeft: { dx: -1 }, ArrowRight: { dx: 1 }, ArrowUp: { dy: -1 }, ArrowDown: { dy: 1 } };
const ARCHITECTURE_NAMES = { lenet: "LeNet-5", sliding_lenet: "Sliding LeNet", textcnn: "TextCNN" };
const MAX_STAGE_CHANNELS = 24; // a photo model's stage may have over a thousand
const clampIndex = (index, length) => Math.max(0, Math.min(index, length - 1));

let layers = []; // each merges a row of the model's layer table, its activations and its layout

// Return the activations as 2D `grids`, each grid's CSS `style`, and `getIndex`, which maps a cell
// to its tensor index.
function computeLayout({ shape, values, kernel, channels }, isOutput) {
  const getBlockStyle = (rowCount) => ({ width: "100%", height: `${Math.min(14, rowCount * 0.7)}rem` });
  if (shape.length === 1 && isOutput) {
    const style = { minWidth: "2rem", height: "1.6rem" };
    return { grids: values.map((value) => [[value]]), style, getIndex: ({ map }) => [map] };
  }
  if (shape.length === 1) {
    const style = { width: `min(100%, ${shape[0] * 2.2}rem)`, height: "1.6rem" };
    return { grids: [[values]], style, getIndex: ({ x }) => [x] };
  }
  if (shape.length === 2) { // one row per token, so a convolution's [filter, token] output is transposed
    const rows = kernel ? values[0].map((_, token) => values.map((row) => row[token])) : values;
    return { grids: [rows], style: getBlockStyle(rows.length), getIndex: ({ y, x }) => (kernel ? [x, y] : [y, x]) };
  }
  const [channelCount, height] = shape;
  const getIndex = ({ map, y, x }) => [map, y, x];
  if (isOutput) return { grids: values, style: { flex: 1, height: "1rem" }, getIndex };
  if (height === 1) return { grids: [values.flat()], style: getBlockStyle(channelCount), getIndex: ({ y, x }) => [y, 0, x] };
  if (channels) {
    const style = { width: "4.5rem", aspectRatio: 1 };
    return { grids: channels.map((channel) => values[channel]), style, getIndex: ({ map, y, x }) => [channels[map], y, x] };
  }
  const [, inputHeight, inputWidth] = layers[0].shape;
  const aspectRatio = inputWidth / inputHeight; // every feature map covers the entire input
  const heightRem = channelCount > 8 ? 3.8 / aspectRatio ** 0.6 : Math.min(6, 3 + height * 0.11);
  return { grids: values, style: { width: `min(100%, ${heightRem * aspectRatio}rem)`, aspectRatio }, getIndex };
}

function clampCell({ grids }, { map, y, x }) {
  return { map: clampIndex(map, grids.length), y: clampIndex(y, grids[0].length), x: clampIndex(x, grids[0][0].length) };
}

// Return the indices of the channels with the largest activations, in descending order.
function selectTopChannels(values) {
  const magnitudes = values.map(getMaxMagnitude);
  return [...magnitudes.keys()].sort((a, b) => magnitudes[b] - magnitudes[a]).slice(0, MAX_STAGE_CHANNELS);
}

function renderLayerCard(layer, content) {
  const notes = [layer.shape.join(" × ")];
  if (layer.parameters) notes.push(`${formatCount(layer.parameters)} parameters`);
  if (layer.channels?.length < layer.shape[0]) notes.push(`the ${layer.channels.length} most active channels`);
  const paragraphs = notes.map((note) => createElement("p", "muted", note));
  return createElement("div", "layer card", createElement("div", "", createElement("h3", "", layer.layer), ...paragraphs), content);
}

function renderClosedStage(layer) {
  const button = createElement("button", "", "Show feature maps");
  button.onclick = () => {
    button.textContent = "Loading…";
    updateState({ openStage: layer.layer });
  };
  const field = createElement("span", "muted", `Receptive field: ${layer.receptive_field} × ${layer.receptive_field} input pixels`);
  return renderLayerCard(layer, createElement("div", "buttons", button, field));
}

function renderLayer(layer, labels) {
  if (!layer.values) return renderClosedStage(layer);
  const { grids, style } = Object.assign(layer, computeLayout(layer, Boolean(labels)));
  const rowCount = grids[0].length;
  const columnCount = grids[0][0].length;
  // Scaled by its own magnitude, a single cell would always have the same color.
  const isSingleCell = layer.shape.every((size) => size === 1);
  const maxMagnitude = isSingleCell ? Math.hypot(1, getMaxMagnitude(layer.values)) : getMaxMagnitude(layer.values);
  const selectCell = (cell, isPinned) =>
    updateState({ selectedCell: { layer: layer.layer, ...clampCell(layer, cell), isPinned } });

  layer.mapElements = grids.map((grid, map) => {
    const element = createElement("div", "map", renderHeatmap(grid, maxMagnitude));
    const getPointerCell = ({ offsetX, offsetY }) => ({
      map,
      y: Math.floor((offsetY / element.clientHeight) * rowCount),
      x: Math.floor((offsetX / element.clientWidth) * columnCount),
    });
    Object.assign(element.style, style);
    element.onpointermove = (event) => {
      if (event.pointerType === "mouse" && !state.selectedCell?.isPinned) selectCell(getPointerCell(event), false);
    };
    element.onclick = (event) => selectCell(getPointerCell(event), true);
    return element;
  });
  const addLabel = (element, map) =>
    createElement("div", columnCount > 1 ? "class row" : "class", createElement("span", "muted", labels[map]), element);
  const container = createElement("div", "maps", ...(labels ? layer.mapElements.map(addLabel) : layer.mapElements));
  Object.assign(container, { tabIndex: 0, role: "application", ariaLabel: `${layer.layer}: arrow keys select a cell` });
  const getCurrentCell = () =>
    state.selectedCell?.layer === layer.layer ? state.selectedCell : { map: 0, y: rowCount >> 1, x: columnCount >> 1 };
  container.onfocus = () => container.matches(":focus-visible") && selectCell(getCurrentCell(), false);
  container.onkeydown = (event) => {
    if (!KEY_OFFSETS[event.key]) return;
    event.preventDefault();
    const { dx = 0, dy = 0 } = KEY_OFFSETS[event.key];
    const { map, y, x } = getCurrentCell();
    // Columns are numbered across all maps. In single-row maps, `dy` moves between maps.
    const column = clampIndex((map + (rowCount === 1 ? dy : 0)) * columnCount + x + dx, grids.length * columnCount);
    selectCell({ map: Math.floor(column / columnCount), y: y + dy, x: column % columnCount }, true);
  };
  return renderLayerCard(layer, container);
}

function mergeLayers({ model, prediction }) {
  if (!prediction.feature_maps) return [];
  const stageNames = isPhotoModel(model) ? model.architecture.stages.map(({ layer }) => layer) : [];
  return model.layers.map((row) => {
    const layer = { ...row, ...prediction.feature_maps.find((featureMap) => featureMap.layer === row.layer) };
    if (layer.values && stageNames.includes(layer.layer)) layer.channels = selectTopChannels(layer.values);
    return layer;
  });
}

function renderLayers({ result }) {
  const model = result?.model;
  layers = result ? mergeLayers(result) : [];
  $("network").hidden = !result;
  $("layer-view").hidden = $("legend").hidden = !layers.length;
  $("too-long").hidden = layers.length > 0;
  $("layers").replaceChildren(...layers.map((layer) => renderLayer(layer, layer.layer === "output" && model.labels)));
  if (!result) return;
  const { kind, name } = model.architecture;
  $("architecture").textContent = `${ARCHITECTURE_NAMES[kind] ?? name ?? kind}, ${formatCount(model.parameters)} parameters`;
}

// In a narrow viewport the inspector overlays the page, on the half opposite the selected cell.
function positionInspector() {
  const cell = $("layers").querySelector(".outline")?.getBoundingClientRect();
  if (!cell) return;
  const isVisible = cell.bottom > 0 && cell.top < innerHeight;
  const side = cell.top + cell.height / 2 > innerHeight / 2 ? "top" : "bottom";
  $("inspector").dataset.side = isVisible ? side : "none";
}

function renderSelectedCell({ result, selectedCell }) {
  $("layers").querySelector(".outline")?.remove();
  const layer = layers.find((candidate) => candidate.values && candidate.layer === selectedCell?.layer);
  $("inspector").hidden = !layer;
  if (!layer) return;
  const cell = clampCell(layer, selectedCell); // a pinned cell persists across results of different shapes
  const mapElement = layer.mapElements[cell.map];
  mapElement.append(createOutline(mapElement.firstChild, cell.x, cell.y, 1, 1));
  $("unpin").hidden = !selectedCell.isPinned;
  $("cell").replaceChildren(...renderCellDetails(result, layers, layer, layer.getIndex(cell)));
  positionInspector();
}

export function initLayerView() {
  $("too-long").textContent = `Layers are shown for texts of up to ${formatCount(MAX_FEATURE_MAP_TEXT_LENGTH)} characters.`;
  $("colorbar").append(renderHeatmap([Array.from({ length: 65 }, (_, index) => index - 32)]));
  subscribe(["result"], renderLayers);
  subscribe(["result", "selectedCell"], renderSelectedCell);
  addEventListener("scroll", positionInspector);
  $("unpin").onclick = () => updateState({ selectedCell: null });
  addEventListener("keydown", (event) => event.key === "Escape" && updateState({ selectedCell: null }));
}
