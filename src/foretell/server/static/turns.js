// Turns on the page. A model's text goes in as text, or as HTML that the server has sanitized.

import { renderMarkdown } from "./api.js";

const REDRAW_MILLISECONDS = 120;
const SOURCES = {
  target: "the model itself",
  model: "the draft model",
  lookup: "lookup in the text",
  recycled: "earlier guesses",
  grammar: "the grammar",
  prediction: "the prediction",
};

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fromTemplate(id) {
  const root = document.getElementById(id).content.firstElementChild.cloneNode(true);
  return [root, (selector) => root.querySelector(selector)];
}

function copyOnClick(button, text) {
  button.onclick = async () => {
    // Browsers allow it only on loopback and over HTTPS.
    const copied = await navigator.clipboard?.writeText(text()).then(() => true, () => false);
    button.textContent = copied ? "Copied" : "Select it to copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

export function userView(turn, { onEdit }) {
  const [root, part] = fromTemplate("user-turn");
  const [editor, field] = [part(".editor"), part("textarea")];
  const edit = (isOn) => {
    editor.hidden = !isOn;
    part(".text").hidden = part("footer").hidden = isOn;
    field.value = turn.content;
    (isOn ? field : part(".edit")).focus();
  };
  part(".text").textContent = turn.content;
  part(".edit").onclick = () => edit(true);
  part(".cancel").onclick = () => edit(false);
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (field.value.trim()) onEdit(field.value);
  };
  return root;
}

export class AnswerView {
  #answer;
  #part;
  #onGrowth;
  #drawn = 0; // characters of the content
  #rest = ""; // of those, the ones whose Markdown may yet change
  #isDrawing = false;

  constructor(answer, { onRetry, onCompare, onGrowth }) {
    [this.root, this.#part] = fromTemplate("answer-turn");
    this.#answer = answer;
    this.#onGrowth = onGrowth;
    this.#part(".retry").onclick = onRetry;
    this.#part(".compare").onclick = onCompare;
    copyOnClick(this.#part(".copy"), () => answer.content);
    this.update();
  }

  update() {
    const { reasoning, finish } = this.#answer;
    const figures = this.#answer.figures?.tokens ? this.#answer.figures : null; // the count comes last
    this.#part(".reasoning").hidden = !reasoning;
    this.#part(".reasoning .text").textContent = reasoning.trim();
    this.#part(".compare").hidden = !figures?.aPass;
    this.#part(".figures").textContent = [
      figures && `${figures.tokens} tokens`,
      figures?.aPass && `${((figures.tokens - 1) / figures.seconds).toFixed(1)} a second`,
      figures?.aPass && `${figures.aPass.toFixed(2)} a pass`,
      { length: "cut off by the limit", stopped: "stopped" }[finish],
    ].filter(Boolean).join(" · ");
    this.#drawSources();
    this.#drawRace();
    this.#drawMarkdown();
    this.#onGrowth();
  }

  #drawSources() {
    const [{ sources }, shown, counts] = [this.#answer, this.#part(".tinted .text"), {}];
    shown.lastChild?.remove(); // it may have grown
    for (const { text, source } of sources.slice(shown.childElementCount)) {
      shown.appendChild(element("span", { title: SOURCES[source] }, text)).dataset.source = source;
    }
    for (const { source, tokens } of sources) counts[source] = (counts[source] ?? 0) + tokens;
    this.#part(".legend").replaceChildren();
    for (const source of Object.keys(SOURCES).filter((each) => counts[each])) {
      const item = element("li", {}, `${counts[source]} from ${SOURCES[source]}`);
      this.#part(".legend").appendChild(item).dataset.source = source;
    }
  }

  #drawRace() {
    const { figures, plain } = this.#answer;
    this.#part(".race").hidden = !plain;
    if (!plain) return;
    for (const [name, { seconds }] of Object.entries({ drafted: figures, plain })) {
      this.#part(`meter.${name}`).value = seconds / Math.max(figures.seconds, plain.seconds);
      this.#part(`span.${name}`).textContent = `${seconds.toFixed(2)} s`;
    }
    const speed = `${(plain.seconds / figures.seconds).toFixed(2)} times as fast with drafts`;
    this.#part(".verdict").classList.toggle("differs", !plain.isSame);
    this.#part(".verdict").textContent = plain.isSame
      ? `The same text, ${speed}. Times are from the first token.`
      : "The texts differ. On the torch back end, rounding can do that.";
  }

  async #drawMarkdown() {
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    while (this.#drawn < this.#answer.content.length) {
      const text = this.#rest + this.#answer.content.slice(this.#drawn);
      this.#drawn = this.#answer.content.length;
      try {
        const { finished, unfinished, rest } = await renderMarkdown(text);
        this.#part(".finished").insertAdjacentHTML("beforeend", finished);
        this.#part(".unfinished").innerHTML = unfinished;
        this.#rest = rest;
        this.#decorate();
      } catch {
        this.#part(".unfinished").replaceChildren(element("p", { className: "text" }, text));
        this.#rest = text;
      }
      this.#onGrowth();
      await new Promise((done) => setTimeout(done, REDRAW_MILLISECONDS));
    }
    this.#isDrawing = false;
  }

  #decorate() {
    for (const link of this.root.querySelectorAll(".markdown a")) link.target = "_blank";
    for (const code of this.root.querySelectorAll(".markdown :not(.code) > pre")) {
      const button = element("button", { ariaLabel: "Copy the code" }, "Copy");
      const box = element("div", { className: "code" }, button);
      copyOnClick(button, () => code.textContent);
      code.replaceWith(box);
      box.prepend(code);
    }
  }
}
