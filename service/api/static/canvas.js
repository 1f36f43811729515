// Renders numeric arrays as canvases, with one pixel per value.

const ZERO_COLOR = [14, 18, 34];
const POSITIVE_COLORS = [[36, 86, 214], [90, 195, 235], [200, 245, 255]];
const NEGATIVE_COLORS = [[130, 40, 50], [240, 110, 70], [255, 210, 150]];
const OVERLAY_OPACITY = 0.55;
const OVERLAY_SIDE = 640; // pixels

// The result is positive, so it is a safe divisor.
export const getMaxMagnitude = (values) => values.flat(3).reduce((max, value) => Math.max(max, Math.abs(value)), 1e-9);

export const createCanvas = (width, height) => Object.assign(document.createElement("canvas"), { width, height });

function renderPixels(height, width, getColor) {
  const image = new ImageData(width, height);
  for (let index = 0; index < width * height; index++) {
    image.data.set([...getColor(Math.floor(index / width), index % width), 255], index * 4);
  }
  const canvas = createCanvas(width, height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Map a value in [-1, 1] to RGB on a diverging colormap.
function interpolateColor(value) {
  const stops = [ZERO_COLOR, ...(value < 0 ? NEGATIVE_COLORS : POSITIVE_COLORS)];
  const position = Math.min(Math.abs(value), 0.999) * (stops.length - 1);
  const [from, to] = stops.slice(Math.floor(position));
  return from.map((level, channel) => level + (to[channel] - level) * (position % 1));
}

// Zero is dark, positive values are blue, and negative values are red.
export function renderHeatmap(rows, maxMagnitude = getMaxMagnitude(rows)) {
  return renderPixels(rows.length, rows[0].length, (y, x) => interpolateColor(rows[y][x] / maxMagnitude));
}

// Render a [channels, height, width] tensor of 1 or 3 channels, with min-max normalisation.
export function renderInputImage(channels) {
  const values = channels.flat(2);
  const min = values.reduce((a, b) => Math.min(a, b));
  const range = values.reduce((a, b) => Math.max(a, b)) - min || 1;
  return renderPixels(channels[0].length, channels[0][0].length, (y, x) =>
    [0, 1, 2].map((channel) => ((channels[channel % channels.length][y][x] - min) / range) * 255),
  );
}

// Render `region` of `photo` under a smoothed heatmap of `rows`.
export function renderOverlay(photo, region, rows) {
  const scale = OVERLAY_SIDE / Math.max(region.width, region.height);
  const canvas = createCanvas(Math.ceil(region.width * scale), Math.ceil(region.height * scale));
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(photo, region.left, region.top, region.width, region.height, 0, 0, canvas.width, canvas.height);
  context.globalAlpha = OVERLAY_OPACITY;
  context.drawImage(renderHeatmap(rows), 0, 0, canvas.width, canvas.height);
  return canvas;
}

// Return an overlay element that outlines a rectangle given in `canvas` pixels.
export function createOutline(canvas, left, top, width, height) {
  const outline = Object.assign(document.createElement("div"), { className: "outline" });
  Object.assign(outline.style, {
    left: `${(left / canvas.width) * 100}%`,
    top: `${(top / canvas.height) * 100}%`,
    width: `${(width / canvas.width) * 100}%`,
    height: `${(height / canvas.height) * 100}%`,
  });
  return outline;
}
