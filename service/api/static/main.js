// Entry point: initialises the views, and renders the model selector, text fields and API key form.

import { initApi, pollModels } from "./api.js";
import { initCurlView } from "./curl.js";
import { $ } from "./dom.js";
import { initExamples } from "./examples.js";
import { initLayerView } from "./layers.js";
import { initPad } from "./pad.js";
import { initPredictionView } from "./prediction.js";
import { isLineModel, selectModel, state, subscribe, updateState } from "./state.js";

const SESSION_KEY = `convserve:${location.pathname}`;

// Keep the model and the typed input across a reload or Back, in this tab only.
function initSession() {
  try {
    updateState(JSON.parse(sessionStorage.getItem(SESSION_KEY)) ?? {});
  } catch {
    return; // storage is disabled
  }
  addEventListener("pagehide", () => {
    const { selectedModel, restoredModelName, text, format } = state;
    sessionStorage.setItem(SESSION_KEY, JSON.stringify({ restoredModelName: selectedModel?.name ?? restoredModelName, text, format }));
  });
}

initSession();
initApi();
initPad();
initExamples();
initPredictionView();
initLayerView();
initCurlView();

subscribe(["models", "selectedModel"], ({ models, selectedModel }) => {
  $("model-selector").hidden = !selectedModel;
  $("image-input").hidden = selectedModel?.kind !== "image";
  $("text-input").hidden = selectedModel?.kind !== "text";
  if (!selectedModel) return;
  const { name } = selectedModel;
  const options = models.map((model) => new Option(`${model.name} (${model.kind})`, model.name));
  if (!models.some((model) => model.name === name)) options.push(new Option(`${name} (removed)`, name));
  $("model").replaceChildren(...options);
  $("model").value = name;
});
$("model").onchange = () => selectModel($("model").value);

for (const field of ["text", "format"]) {
  subscribe([field], () => {
    if ($(field).value !== state[field]) $(field).value = state[field]; // assignment moves the caret
  });
  $(field).oninput = () => updateState({ [field]: $(field).value });
}
subscribe(["model"], ({ model }) => ($("format-field").hidden = !isLineModel(model)));

subscribe(["isKeyRequired", "apiKey", "pollError"], ({ isKeyRequired, apiKey, pollError }) => {
  $("key-form").hidden = !isKeyRequired;
  $("key-rejected").hidden = !(apiKey && pollError?.status === 401);
});
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  updateState({ apiKey: $("key").value.trim(), pollError: null });
  pollModels();
};
