// The page: which chat is open, and the one request that may be running.

import { Refusal, listModels, setKey, streamChat } from "./api.js";
import * as chats from "./chats.js";
import { AnswerView, element, userView } from "./turns.js";

const POLL_MILLISECONDS = 400;
const $ = (id) => document.getElementById(id);

let chat = chats.loadChat(location.hash.slice(1)) ?? chats.newChat(chats.loadChats()[0]);
let running = null; // the AbortController of the request
let follows = true; // the view stays at the end, unless the reader has scrolled away

function showStatus(text = "", share = null) {
  $("status-text").textContent = text;
  $("progress").hidden = share === null;
  $("progress").value = share ?? 0;
}

function showProblem(error) {
  $("problem").hidden = !error;
  if (error?.code === "invalid_api_key") $("unlock").showModal();
  const unreachable = "The server does not answer. Start it with `foretell serve`, and try again.";
  $("problem").textContent = error instanceof Refusal ? error.message : unreachable;
}

function follow() {
  if (follows) $("scroller").scrollTop = $("scroller").scrollHeight;
}

function save(saved = chat) {
  try {
    chats.saveChat(saved);
  } catch {
    showProblem(new Refusal({ message: "the browser has no room for this chat, so delete older ones" }));
  }
  history.replaceState(null, "", `#${chat.id}`);
  drawList();
}

function open(opened) {
  running?.abort();
  chat = opened;
  history.replaceState(null, "", `#${chat.id}`);
  $("show-chats").ariaExpanded = "false";
  showProblem(null);
  drawList();
  drawTurns();
  $("message").focus();
  return refreshModels();
}

function drawList() {
  const items = chats.loadChats().map(({ id, turns: [first] }) => {
    const title = first.content.slice(0, 80);
    const choose = element("button", { className: "title", ariaCurrent: String(id === chat.id) }, title);
    const remove = element("button", { ariaLabel: `Delete ${title}` }, "×");
    choose.onclick = () => open(chats.loadChat(id) ?? chats.newChat(chat));
    remove.onclick = () => {
      if (!confirm(`Delete "${title}"?`)) return;
      chats.deleteChat(id);
      if (id !== chat.id) return drawList();
      chat.turns = []; // or a request that is still running would save it again
      open(chats.newChat(chat));
    };
    return element("li", {}, choose, remove);
  });
  $("chat-list").replaceChildren(...items);
}

function viewOf(turn, index) {
  const earlier = chat.turns.slice(0, index);
  // Going back to a turn drops those after it.
  const redo = (turns, kept) => {
    const loses = chat.turns.length > index + kept;
    if (!running && (!loses || confirm("The later turns will be deleted. Go on?"))) ask(turns);
  };
  if (turn.role === "user") {
    return { root: userView(turn, { onEdit: (content) => redo([...earlier, { role: "user", content }], 2) }) };
  }
  const onCompare = () => running || compare(turn, earlier, view);
  const view = new AnswerView(turn, { onRetry: () => redo(earlier, 1), onCompare, onGrowth: follow });
  return view;
}

function drawTurns() {
  const views = chat.turns.map(viewOf);
  $("welcome").hidden = views.length > 0;
  $("turns").replaceChildren(...views.map((each) => each.root));
  follows = true;
  follow();
  return views;
}

async function refreshModels() {
  try {
    const models = await listModels();
    const label = ({ id, bytes, loaded }) => (bytes ? `${id} · ${(bytes / 1e9).toFixed(1)} GB${loaded ? " · loaded" : ""}` : id);
    const choices = [models.find((each) => each.id === chat.model), models.find((each) => each.loaded), models[0]];
    $("model").replaceChildren(...models.map((each) => new Option(label(each), each.id)));
    chat.model = $("model").value = choices.find(Boolean)?.id;
  } catch (error) {
    showProblem(error);
  }
}

// Shows how far the model has loaded, for as long as `isWaiting`.
async function watchLoading(name, isWaiting) {
  while (isWaiting()) {
    const loading = (await listModels().catch(() => [])).find((each) => each.id === name)?.loading;
    if (isWaiting() && loading !== undefined) showStatus(`Loading ${name}`, loading);
    await new Promise((done) => setTimeout(done, POLL_MILLISECONDS));
  }
}

function setBusy(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  $("turns").ariaBusy = String(Boolean(controller));
}

// Streams into `answer`, and says whether it came to its end.
async function run(request, answer, onChunk) {
  let isWaiting = true;
  setBusy(new AbortController());
  showProblem(null);
  showStatus("Waiting for the model");
  watchLoading(request.model, () => isWaiting);
  try {
    for await (const chunk of streamChat(request, running.signal)) {
      isWaiting = false;
      if (chunk.progress) {
        const { done, total, seconds_left } = chunk.progress;
        showStatus(`Reading the prompt: ${done} of ${total} tokens, ${Math.ceil(seconds_left)} s left`, done / total);
      } else {
        chats.addChunk(answer, chunk);
        onChunk();
      }
    }
    return true;
  } catch (error) {
    if (error.name !== "AbortError") showProblem(error);
    return false;
  } finally {
    isWaiting = false;
    setBusy(null);
    showStatus();
  }
}

async function ask(turns) {
  const [own, before] = [chat, chat.turns];
  const answer = chats.newAnswer(chats.settingsOf(own));
  own.turns = [...turns, answer];
  const view = drawTurns().at(-1);
  save(own);
  $("message").focus();
  const isWhole = await run(chats.requestFor(answer.settings, turns), answer, () => {
    showStatus(answer.reasoning && !answer.content ? "Reasoning" : "");
    view.update();
  });
  if (!isWhole) answer.finish = "stopped";
  view.update();
  if (!isWhole && !answer.sources.length && own.turns.length) takeBack(own, before, turns.at(-1));
  save(own);
  if (isWhole) refreshModels();
}

// A request that gave nothing leaves the chat as it was, and what was typed in the field.
function takeBack(own, before, asked) {
  own.turns = before;
  if (!before.length) chats.deleteChat(own.id);
  if (!before.includes(asked)) $("message").value = [asked.content, $("message").value].filter(Boolean).join("\n");
  if (own === chat) drawTurns();
}

async function compare(answer, earlier, view) {
  const [own, plain] = [chat, chats.newAnswer()];
  const count = () => plain.sources.reduce((sum, each) => sum + each.tokens, 0);
  const request = { ...chats.requestFor(answer.settings, earlier), draft: "none" };
  if (await run(request, plain, () => showStatus("Running without drafts", count() / answer.figures.tokens))) {
    const isSame = plain.content === answer.content && plain.reasoning === answer.reasoning;
    answer.plain = { seconds: plain.figures.seconds, isSame };
    view.update();
    save(own);
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (running || !content.trim()) return;
  $("message").value = "";
  ask([...chat.turns, { role: "user", content }]);
};
document.addEventListener("keydown", (event) => {
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (sends && event.target.matches("main textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
});
$("stop").onclick = () => {
  running?.abort();
  $("message").focus();
};
$("new-chat").onclick = () => open(chats.newChat(chat));
$("show-chats").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
$("model").onchange = () => {
  chat.model = $("model").value;
  save();
};
$("show-settings").onclick = () => {
  for (const field of $("settings").querySelectorAll("[name]")) field.value = chat.settings[field.name] ?? "";
  $("settings").showModal();
};
$("settings").oninput = ({ target }) => (chat.settings[target.name] = target.value);
$("settings").onclose = () => save();
$("unlock").onsubmit = ({ target }) => {
  setKey(target.elements.key.value.trim());
  setTimeout(() => open(chat)); // once the dialog has closed
};
$("scroller").onscroll = ({ target }) => (follows = target.scrollHeight - target.scrollTop - target.clientHeight < 40);
addEventListener("pagehide", () => running && save());
addEventListener("storage", () => {
  // Another tab may have added to this chat, which a save from here must not undo.
  const stored = chats.loadChat(chat.id);
  if (!running && stored && JSON.stringify(stored.turns) !== JSON.stringify(chat.turns)) open(stored);
  else drawList();
});

open(chat);
