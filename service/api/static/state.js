// The page's single store. Event handlers only update it, and every view renders from it.

export const state = {
  apiKey: "",
  isKeyRequired: false, // the server requires an API key, and has not accepted `apiKey`
  pollError: null, // from the last poll of /models
  models: [], // summaries from /models
  selectedModel: null, // one of `models`
  model: null, // the selected model's details, once fetched
  restoredModelName: null, // the model that was selected before a reload
  text: "",
  format: "", // for a line model
  image: null, // {file, isDrawing, crop}; `file` may be a promise
  preview: null, // the decoded image, or false if the browser cannot decode it
  status: "idle", // or pending, succeeded, failed
  result: null, // {prediction, model, input, command}; kept while pending, so that it can fade out
  requestError: null, // from the last classification request
  openStage: null, // the photo model's stage whose feature maps are fetched; by default, the last
  selectedCell: null, // {layer, map, y, x, isPinned}, for the inspector
};

const subscriptions = [];

// Call `listener` now, and whenever one of the state's `fields` changes.
export function subscribe(fields, listener) {
  subscriptions.push({ fields, listener });
  listener(state);
}

export function updateState(changes) {
  const changedFields = Object.keys(changes).filter((field) => state[field] !== changes[field]);
  Object.assign(state, changes);
  for (const { fields, listener } of subscriptions) {
    if (fields.some((field) => changedFields.includes(field))) listener(state);
  }
}

export function selectModel(name) {
  const selectedModel = state.models.find((model) => model.name === name);
  updateState({ selectedModel, model: null, pollError: null, result: null, selectedCell: null });
}

export const isLineModel = (model) => model?.architecture.kind === "sliding_lenet";
export const isPhotoModel = (model) => model?.architecture.kind === "backbone";

// A photo model's explanation omits the network's input, so it is fetched as the first feature map.
export const getInputTensor = (prediction) => prediction.explanation.input ?? prediction.feature_maps[0].values;
