// Calls to the server that served this page.

const KEY = "foretell.key";

const ADVICE = {
  context_length_exceeded: "Start a new chat, or shorten a message.",
  not_found: "Choose another model.",
  queue_full: "Try again in a moment.",
};

export class Refusal extends Error {
  constructor({ message, code }) {
    const sentence = message[0].toUpperCase() + message.slice(1);
    super(`${sentence}. ${ADVICE[code] ?? ""}`.trim());
    this.code = code;
  }
}

export function setKey(key) {
  sessionStorage.setItem(KEY, key);
}

async function call(route, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(route, { headers, signal, ...sending });
  if (!response.ok) throw new Refusal((await response.json()).error);
  return response;
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// Gives `finished` and `unfinished` as sanitized HTML, and the `rest`: the text of the latter.
export async function renderMarkdown(text) {
  return (await call("markdown", { text })).json();
}

export async function* streamChat(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true }, show_drafting: true };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", part; !(part = await reader.read()).done; ) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
  throw new TypeError("the stream was cut off");
}
