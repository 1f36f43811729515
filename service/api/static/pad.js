// The drawing pad, which also accepts an uploaded, dropped or pasted image. Dragging over an
// image selects its `crop`.

import { createCanvas, createOutline, renderInputImage } from "./canvas.js";
import { $ } from "./dom.js";
import { decodeUpright } from "./orientation.js";
import { getInputTensor, isLineModel, state, subscribe, updateState } from "./state.js";

export const SQUARE_PAD = { width: 560, height: 560, penWidth: 30 };
export const WIDE_PAD = { width: 1120, height: 420, penWidth: 18 };
export const INK_COLOR = "#191d27";
const TRANSPARENCY_BACKGROUND = "#8b92a3"; // contrasts with both white and black strokes
const MAX_PHOTO_ASPECT_RATIO = 0.75; // height / width up to which a wide pad grows for a photo
const SUBMIT_INTERVAL_MS = 250; // during a stroke
const MIN_CROP_SIDE = 8; // CSS pixels; a shorter drag is a click
const HINTS = {
  draw: "Draw, or drop or paste a photo",
  crop: "Drag to crop, or clear to draw",
  locked: "Clear the image to draw",
};

const pad = $("pad");
const context = pad.getContext("2d");
const getPadSize = () => (isLineModel(state.model) ? WIDE_PAD : SQUARE_PAD);
let stroke = null; // {pointerId, lastPoint, lastSubmitTime}
let drag = null; // {pointerId, start}, while a crop is selected

export function submitCanvas(canvas, isDrawing) {
  updateState({ image: { file: new Promise((resolve) => canvas.toBlob(resolve)), isDrawing }, preview: canvas });
}

async function submitFile(file) {
  if (!file || state.selectedModel?.kind !== "image") return;
  const image = { file };
  stroke = drag = null;
  updateState({ image, preview: null });
  const preview = await decodeUpright(file).catch(() => false);
  if (state.image === image) updateState({ preview });
}

// If the browser cannot decode the image, display the server's preprocessed crop instead.
function getDisplayedImage({ image, preview, result }) {
  if (preview) return { bitmap: preview, region: { left: 0, top: 0, width: preview.width, height: preview.height } };
  const prediction = preview === false && result?.input === image && result.prediction;
  return prediction && { bitmap: renderInputImage(getInputTensor(prediction)), region: prediction.explanation.box };
}

// Return the key of HINTS that says what a drag does. A file that nothing could decode leaves the pad empty.
function getPadMode({ image, preview, status }) {
  if (!image || image.isDrawing || (preview === false && status === "failed")) return "draw";
  return preview ? "crop" : "locked";
}

// Return the left, top, width and height of an image scaled to fit the pad, and centred.
function fitToPad({ width, height }) {
  const scale = Math.min(pad.width / width, pad.height / height);
  return [(pad.width - width * scale) / 2, (pad.height - height * scale) / 2, width * scale, height * scale];
}

function renderPad({ image, preview, model }) {
  document.body.classList.toggle("wide", isLineModel(model));
  $("pad-hint").textContent = HINTS[getPadMode(state)];
  $("reset-crop").hidden = !image?.crop;
  $("no-preview").hidden = preview !== false || !getDisplayedImage(state);
  if (stroke) return; // the canvas is newer than the state during a stroke
  const { bitmap } = getDisplayedImage(state) || {};
  const { width, height } = getPadSize();
  const photoAspect = bitmap && !image.isDrawing ? Math.min(bitmap.height / bitmap.width, MAX_PHOTO_ASPECT_RATIO) : 0;
  Object.assign(pad, { width, height: Math.max(height, width * photoAspect) });
  context.fillStyle = "#fff";
  context.fillRect(0, 0, pad.width, pad.height);
  if (!bitmap) return;
  if (!image.isDrawing) context.fillStyle = TRANSPARENCY_BACKGROUND;
  context.fillRect(...fitToPad(bitmap));
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, ...fitToPad(bitmap));
}

// Return an outline on the pad for `box`, which is in the original image's pixels.
function outlineBox(box) {
  const { bitmap, region } = getDisplayedImage(state);
  const [left, top, width, height] = fitToPad(bitmap);
  const scaleX = width / region.width;
  const scaleY = height / region.height;
  const x = left + (box.left - region.left) * scaleX;
  const y = top + (box.top - region.top) * scaleY;
  return createOutline(pad, x, y, box.width * scaleX, box.height * scaleY);
}

const renderCrop = (crop) => $("crop").replaceChildren(crop ? outlineBox(crop) : "");

function renderBoxes({ image, result }) {
  const characters = (result?.input === image && getDisplayedImage(state) && result.prediction.characters) || [];
  const outlines = characters.map(({ label, box }) => {
    const outline = outlineBox(box);
    outline.dataset.label = label;
    return outline;
  });
  $("boxes").replaceChildren(...outlines);
  if (!drag) renderCrop(image?.crop);
}

// Return the image pixel under a pointer event, clamped to the image.
function getImagePoint({ offsetX, offsetY }) {
  const { preview } = state;
  const [left, top, width, height] = fitToPad(preview);
  const scale = pad.width / pad.clientWidth;
  const toPixel = (fraction, size) => Math.round(Math.max(0, Math.min(fraction, 1)) * size);
  return { x: toPixel((offsetX * scale - left) / width, preview.width), y: toPixel((offsetY * scale - top) / height, preview.height) };
}

// Return the rectangle from the drag's start to `event`, or null if it is too small to be intended.
function getDraggedCrop(event) {
  const { start } = drag;
  const end = getImagePoint(event);
  const width = Math.abs(end.x - start.x);
  const height = Math.abs(end.y - start.y);
  const cssPixelsPerPixel = (fitToPad(state.preview)[2] / state.preview.width) * (pad.clientWidth / pad.width);
  if (!width || !height || Math.max(width, height) * cssPixelsPerPixel < MIN_CROP_SIDE) return null;
  return { left: Math.min(start.x, end.x), top: Math.min(start.y, end.y), width, height };
}

const submitCrop = (crop) => updateState({ image: { ...state.image, crop } });

function finishDrag(event) {
  const crop = event.type === "pointerup" && getDraggedCrop(event);
  drag = null;
  if (crop) submitCrop(crop);
  else renderCrop(state.image.crop);
}

function submitDrawing() {
  stroke.lastSubmitTime = performance.now();
  const copy = createCanvas(pad.width, pad.height);
  copy.getContext("2d").drawImage(pad, 0, 0);
  submitCanvas(copy, true);
}

function extendStroke({ offsetX, offsetY }) {
  const scale = pad.width / pad.clientWidth;
  const x = offsetX * scale;
  const y = offsetY * scale;
  Object.assign(context, { lineWidth: getPadSize().penWidth, lineCap: "round", strokeStyle: INK_COLOR });
  context.beginPath();
  context.moveTo(...(stroke.lastPoint ?? [x - 0.1, y])); // a zero-length line would draw nothing
  context.lineTo(x, y);
  context.stroke();
  stroke.lastPoint = [x, y];
  if (performance.now() - stroke.lastSubmitTime > SUBMIT_INTERVAL_MS) submitDrawing();
}

function clearPad() {
  drag = null;
  updateState({ image: null, preview: null });
}

export function initPad() {
  subscribe(["image", "preview", "model", "result", "status"], renderPad);
  subscribe(["image", "preview", "model", "result"], renderBoxes);
  pad.onpointerdown = (event) => {
    const mode = getPadMode(state);
    if (stroke || drag || event.button || mode === "locked") return;
    pad.setPointerCapture(event.pointerId);
    if (mode === "crop") {
      drag = { pointerId: event.pointerId, start: getImagePoint(event) };
      return;
    }
    if (!state.image?.isDrawing) clearPad();
    stroke = { pointerId: event.pointerId, lastSubmitTime: performance.now() };
    extendStroke(event);
  };
  pad.onpointermove = (event) => {
    if (event.pointerId === drag?.pointerId) renderCrop(getDraggedCrop(event) ?? state.image.crop);
    if (event.pointerId === stroke?.pointerId) extendStroke(event);
  };
  pad.onpointerup = pad.onpointercancel = (event) => {
    if (event.pointerId === drag?.pointerId) finishDrag(event);
    if (event.pointerId !== stroke?.pointerId) return;
    submitDrawing();
    stroke = null;
  };
  $("reset-crop").onclick = () => submitCrop(null);
  $("clear").onclick = clearPad;
  $("choose-file").onclick = () => $("file").click();
  $("file").onchange = () => {
    submitFile($("file").files[0]);
    $("file").value = "";
  };
  addEventListener("paste", (event) => submitFile(event.clipboardData.files[0]));
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    submitFile(event.dataTransfer.files[0]);
  });
}
