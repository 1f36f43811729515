// Decides which failures are retried, and words them for the page. The API's details are written
// for programmers, so they are shown only for the codes whose details suit any reader.

const NON_RETRYABLE_STATUSES = [400, 413, 415, 422, 500];
const BYTES_PER_MEGABYTE = 2 ** 20;
const TEXT_FILE_MESSAGE = "This is not an image: it is a text file."; // the server parses it as base64

const keepDetail = (detail) => detail;

function describeSizeLimit(detail = "") {
  const bytes = detail.match(/([\d,]+) bytes/)?.[1].replaceAll(",", "");
  const limit = bytes ? ` of ${Number((bytes / BYTES_PER_MEGABYTE).toPrecision(3))} MB` : "";
  return `The input exceeds the server's size limit${limit}.`;
}

// By error code: a message, or a function of the API's detail.
const MESSAGES = {
  timeout: "The request timed out.",
  unreachable: "The server cannot be reached.",
  unreadable_file: "This is not an image: it is a directory, or cannot be read.",
  bad_base64: TEXT_FILE_MESSAGE,
  url_not_fetched: TEXT_FILE_MESSAGE,
  empty_picture: "The file is empty.",
  damaged_picture: "The image is cut off or damaged.",
  unsupported_picture: (detail) => `${detail.match(/^The file is [^.,]+/)?.[0] ?? "The server cannot read this file"}. Choose a JPEG or PNG image.`,
  crop_outside_picture: "The selected region is outside the image.",
  invalid_request: (detail) => detail.startsWith("format")
    ? "The format is not valid. Use # for a digit and #+ for one or more, as in ##### or #+.##."
    : "The server rejected this input.",
  answer_too_large: "The layers for this input are too large to show.",
  unknown_model: "The server no longer has this model.",
  overloaded: "The server is busy.",
  blank_picture: keepDetail,
  picture_too_large: keepDetail,
  empty_text: keepDetail,
  text_too_long: keepDetail,
};

export const isRetryable = ({ status }) => !NON_RETRYABLE_STATUSES.includes(status);

export function describeError({ status, code, detail }) {
  const message = status === 413 ? MESSAGES[code] ?? describeSizeLimit : MESSAGES[code];
  if (message) return typeof message === "string" ? message : message(detail);
  return status >= 400 && status < 500 ? "The server rejected this input." : `The server failed (status ${status}).`;
}
