// Decodes an image file upright, as the server does. Browsers disagree on the EXIF orientation of
// WebP and PNG files, so their EXIF chunk is hidden from the browser and applied here.

import { createCanvas } from "./canvas.js";

const ORIENTATION_TAG = 0x0112;
// The linear part [a, b, c, d] of the canvas transform, by orientation.
const TRANSFORMS = {
  2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1],
  5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0],
};

const readTag = (view, offset) => String.fromCharCode(...new Uint8Array(view.buffer, offset, 4));

// Return the offset of the EXIF payload, and the parts of an equivalent file without it.
function findWebpExif(view) {
  for (let offset = 12; offset + 8 <= view.byteLength; ) {
    if (readTag(view, offset) === "EXIF") { // renaming the chunk keeps the RIFF size valid
      return { start: offset + 8, parts: [view.buffer.slice(0, offset), "JUNK", view.buffer.slice(offset + 4)] };
    }
    const size = view.getUint32(offset + 4, true);
    offset += 8 + size + (size % 2);
  }
}

function findPngExif(view) {
  for (let offset = 8; offset + 8 <= view.byteLength; ) {
    const end = offset + 12 + view.getUint32(offset);
    if (readTag(view, offset + 4) === "eXIf") {
      return { start: offset + 8, parts: [view.buffer.slice(0, offset), view.buffer.slice(end)] };
    }
    offset = end;
  }
}

function readOrientation(view, start) {
  const header = start + (readTag(view, start) === "Exif" ? 6 : 0); // some writers keep JPEG's prefix
  const isLittleEndian = readTag(view, header).startsWith("II");
  const directory = header + view.getUint32(header + 4, isLittleEndian);
  for (let index = 0; index < view.getUint16(directory, isLittleEndian); index++) {
    const entry = directory + 2 + 12 * index;
    if (view.getUint16(entry, isLittleEndian) === ORIENTATION_TAG) return view.getUint16(entry + 8, isLittleEndian);
  }
}

async function decodeWithOrientation(file) {
  const findExif = { RIFF: findWebpExif, "\x89PNG": findPngExif }[readTag(new DataView(await file.slice(0, 4).arrayBuffer()), 0)];
  const view = findExif && new DataView(await file.arrayBuffer());
  const exif = findExif?.(view);
  const transform = exif && TRANSFORMS[readOrientation(view, exif.start)];
  if (!transform) return null;
  const bitmap = await createImageBitmap(new Blob(exif.parts));
  const isTransposed = transform[0] === 0;
  const canvas = isTransposed ? createCanvas(bitmap.height, bitmap.width) : createCanvas(bitmap.width, bitmap.height);
  const context = canvas.getContext("2d");
  context.setTransform(...transform, canvas.width / 2, canvas.height / 2);
  context.drawImage(bitmap, -bitmap.width / 2, -bitmap.height / 2);
  return canvas;
}

// Reject if the browser cannot decode `file`. Malformed EXIF data is ignored.
export const decodeUpright = async (file) => (await decodeWithOrientation(file).catch(() => null)) ?? createImageBitmap(file);
