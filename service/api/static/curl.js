// The request as a self-contained curl command. It references the API key by variable, never by value.

import { $ } from "./dom.js";
import { state, subscribe } from "./state.js";

const MAX_DISPLAY_LENGTH = 100_000; // characters; laying out a photo's full base64 would freeze the page

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function encodeBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").at(-1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export async function buildCurlCommand(model, { text, file }, options, apiKey) {
  const url = quoteForShell(new URL(`classify/${model.kind}?${options}`, location.href).href);
  const curl = apiKey ? 'curl -H "Authorization: Bearer $CONVSERVE_API_KEY"' : "curl";
  if (text) return `${curl} -d ${quoteForShell(JSON.stringify({ text }))} ${url}`;
  const lines = (await encodeBase64(await file)).replace(/.{1,76}/g, "$&\n");
  return `base64 -d <<'END_OF_IMAGE' | ${curl} --data-binary @- ${url}\n${lines}END_OF_IMAGE\n`;
}

export function initCurlView() {
  subscribe(["result"], ({ result }) => {
    const command = result?.command ?? "";
    const truncationNotice = command.length > MAX_DISPLAY_LENGTH ? "\n… The Copy button copies the full command." : "";
    $("command").hidden = !command;
    $("file-hint").hidden = !result?.input.file;
    $("curl").textContent = command.slice(0, MAX_DISPLAY_LENGTH) + truncationNotice;
    $("copy-status").textContent = "";
  });
  // navigator.clipboard requires a secure context, whereas execCommand also works over plain HTTP.
  $("copy").onclick = () => {
    getSelection().selectAllChildren($("curl"));
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", state.result.command);
      event.preventDefault();
    };
    $("copy-status").textContent = document.execCommand("copy") ? "Copied." : "Press Ctrl+C to copy it.";
    document.oncopy = null;
  };
}
