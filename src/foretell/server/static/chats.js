// Chats, kept in the browser. Each has a key of its own, so that two tabs can write different ones.

const PREFIX = "foretell.chat.";

export function newChat(like) {
  const id = `${Date.now()}-${Math.random().toString(36).slice(2)}`;
  return { id, model: like?.model, settings: { ...like?.settings }, turns: [] };
}

export function loadChat(id) {
  try {
    const chat = JSON.parse(localStorage.getItem(PREFIX + id));
    return chat.turns.length ? chat : null;
  } catch {
    return null;
  }
}

// The latest first.
export function loadChats() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  const chats = ids.map((key) => loadChat(key.slice(PREFIX.length))).filter(Boolean);
  return chats.sort((a, b) => b.saved - a.saved);
}

export function saveChat(chat) {
  if (chat.turns.length) localStorage.setItem(PREFIX + chat.id, JSON.stringify({ ...chat, saved: Date.now() }));
}

export function deleteChat(id) {
  localStorage.removeItem(PREFIX + id);
}

// All of a request but its messages. With the seed in it, the same request gives the same text.
export function settingsOf(chat) {
  const request = { model: chat.model, seed: Math.floor(Math.random() * 2 ** 31) };
  for (const [name, value] of Object.entries(chat.settings)) {
    if (value !== "") request[name] = ["system", "reasoning_effort"].includes(name) ? value : Number(value);
  }
  return request;
}

export function requestFor({ system, ...settings }, turns) {
  const messages = turns.map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  return { ...settings, messages: system ? [{ role: "system", content: system }, ...messages] : messages };
}

export function newAnswer(settings) {
  return { role: "assistant", settings, content: "", reasoning: "", sources: [] };
}

export function addChunk(answer, { choices: [choice], speculation, timings, usage }) {
  answer.content += choice?.delta.content ?? "";
  answer.reasoning += choice?.delta.reasoning_content ?? "";
  answer.finish = choice?.finish_reason ?? answer.finish;
  for (const [text, source] of choice?.sources ?? []) {
    const last = answer.sources.at(-1);
    if (last?.source === source) Object.assign(last, { text: last.text + text, tokens: last.tokens + 1 });
    else answer.sources.push({ text, source, tokens: 1 });
  }
  if (timings) answer.figures = { seconds: timings.decode_seconds, aPass: speculation.tokens_per_pass };
  if (usage) answer.figures.tokens = usage.completion_tokens;
}
