// Synchronises the state with the server. Each request aborts its predecessor, so no stale response
// is applied. URLs are relative, so the page also works under a proxy's path prefix.

import { buildCurlCommand } from "./curl.js";
import { isRetryable } from "./errors.js";
import { isLineModel, isPhotoModel, state, subscribe, updateState } from "./state.js";

export const MAX_FEATURE_MAP_TEXT_LENGTH = 1000; // a longer text's feature maps are too dense to read
const POLL_INTERVAL_MS = 2000;
const TIMEOUT_MS = 10_000;
const MIN_UPLOAD_BYTES_PER_MS = 50; // extends the timeout in proportion to the upload's size

let pollController, classifyController, pollTimer;

const makeError = (fields) => Object.assign(new Error(fields.code), fields); // {status, code, detail}

async function fetchJson(path, signal, body, uploadBytes = 0) {
  const timeout = AbortSignal.timeout(TIMEOUT_MS + Math.ceil(uploadBytes / MIN_UPLOAD_BYTES_PER_MS));
  const token = String.fromCharCode(...new TextEncoder().encode(state.apiKey)); // headers are byte strings
  let response, payload;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.any([signal, timeout]),
      body,
    });
    payload = await response.json();
  } catch {
    // Reported below: a network error, or a proxy's non-JSON error page.
  }
  if (response?.ok && payload) return payload;
  if (timeout.aborted) throw makeError({ code: "timeout" });
  throw makeError({ status: response?.status, code: response ? payload?.code : "unreachable", detail: payload?.detail });
}

// Return the value of `feature_maps`. All stages of a photo model take megabytes, so one is fetched.
function selectLayers(model, input) {
  if (!isPhotoModel(model)) return !(input.text?.length > MAX_FEATURE_MAP_TEXT_LENGTH);
  const stages = model.architecture.stages.map(({ layer }) => layer);
  return ["input", stages.includes(state.openStage) ? state.openStage : stages.at(-1), "pool", "output"];
}

// Return the query parameters that determine the prediction.
function buildOptions(model, { crop }) {
  const options = new URLSearchParams({ model: model.name });
  if (crop) options.set("crop", [crop.left, crop.top, crop.width, crop.height]);
  if (isLineModel(model) && state.format.trim()) options.set("format", state.format.trim());
  return options;
}

async function fetchPrediction(model, input, options, signal) {
  const details = new URLSearchParams({ version: model.version, explain: true, feature_maps: selectLayers(model, input) });
  const path = `classify/${model.kind}?${options}&${details}`;
  if (input.text) return fetchJson(path, signal, JSON.stringify(input));
  const file = await input.file;
  await file.stream().getReader().read().catch(() => {
    throw makeError({ status: 415, code: "unreadable_file" });
  });
  const form = new FormData(); // as a raw body, a JSON file would be parsed as the request
  form.append("image", file, "image");
  return fetchJson(path, signal, form, file.size);
}

// With `isRefresh`, the current result or error stays visible until the response arrives.
async function classifyInput({ selectedModel, model, image, text }, isRefresh = false) {
  classifyController?.abort();
  classifyController = new AbortController();
  const { signal } = classifyController;
  const input = selectedModel?.kind === "text" ? text.trim() && { text } : image;
  if (!input) return updateState({ status: "idle", result: null, requestError: null });
  if (!isRefresh) updateState({ status: "pending", requestError: null });
  if (!model) return;
  const options = buildOptions(model, input);
  const changes = await fetchPrediction(model, input, options, signal)
    .then(async (prediction) => {
      const result = { prediction, model, input, command: await buildCurlCommand(model, input, options, state.apiKey) };
      return { status: "succeeded", result, requestError: null, pollError: null };
    })
    .catch((requestError) => ({ status: "failed", result: null, requestError }));
  if (signal.aborted) return;
  classifyController = null;
  updateState(changes);
}

// Subscribers compare by identity, so an unchanged value must keep its object.
const reuseIfEqual = (next, previous) => (JSON.stringify(next) === JSON.stringify(previous) ? previous : next);

// Detect new and replaced models, and retry a classification that failed with a transient error.
export async function pollModels() {
  clearTimeout(pollTimer);
  pollController?.abort();
  pollController = new AbortController();
  const { signal } = pollController;
  try {
    const { models } = await fetchJson("models", signal);
    updateState({ isKeyRequired: false, models: reuseIfEqual(models, state.models) });
    // Changing `selectedModel` triggers the next poll.
    if (!state.selectedModel) {
      const defaultModel = models.find((model) => model.default && model.kind === "image");
      return updateState({ selectedModel: models.find(({ name }) => name === state.restoredModelName) ?? defaultModel });
    }
    const model = await fetchJson(`models/${state.selectedModel.name}`, signal);
    if (model.kind !== state.selectedModel.kind) return updateState({ selectedModel: model, model: null, result: null });
    updateState({ model: reuseIfEqual(model, state.model), pollError: null });
    if (state.requestError && isRetryable(state.requestError) && !classifyController) classifyInput(state, true);
  } catch (pollError) {
    if (signal.aborted) return;
    updateState({ pollError, isKeyRequired: state.isKeyRequired || pollError.status === 401 });
  }
  if (!document.hidden) pollTimer = setTimeout(pollModels, POLL_INTERVAL_MS);
}

export function initApi() {
  subscribe(["selectedModel", "model", "image", "text", "format"], classifyInput);
  subscribe(["openStage"], () => classifyInput(state, true));
  subscribe(["selectedModel"], pollModels);
  document.addEventListener("visibilitychange", pollModels);
}
