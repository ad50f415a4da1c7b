// Building the page. Strings only ever become text nodes or attribute values, never markup.

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const SVG_TAGS = new Set(["svg", "g", "rect", "path"]);

/** el("a.tile", {href, onclick}, ...children). Empty children and attributes are left out. */
function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  if (classes.length) node.classList.add(...classes);
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

const number = (count) => count.toLocaleString("en");
const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
const hundredths = (value) => (value / 100).toFixed(2);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));

function minBy(items, cost) {
  let [best, lowest] = [undefined, Infinity];
  for (const item of items) {
    const own = cost(item);
    if (own < lowest) [best, lowest] = [item, own];
  }
  return best;
}

const evenlySpaced = (items, most) => items.filter((_, at) => at % Math.ceil(items.length / most) === 0);

/** Spells out characters that would hide, or reorder the text around them. */
function legible(text) {
  const hidden = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}]/gu;
  return text.replace(hidden, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);
}

const pathText = (text) => el("bdi.path", {}, legible(text));
const matches = (text, query) => folded(text).includes(folded(query.trim()));
const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
const kbd = (key) => el("kbd", {}, key);
const notice = (...children) => el("p.notice", {}, children);
const nothing = (title, text) => el("div.nothing", {}, el("h2", {}, title), el("p", {}, text));

function header(title, lead, ...tools) {
  const text = el("div", {}, el("h1", {}, title), el("p.lead", {}, lead));
  return el("header", {}, text, el("div.tools", {}, tools));
}

function button(label, focus, onclick, attributes = {}) {
  return el("button", { "data-focus": focus, onclick, ...attributes }, label);
}

let toastTimer;
function toast(text, { alarm = false, stays = false } = {}) {
  const close = () => fill($("#toast"));
  clearTimeout(toastTimer);
  fill($("#toast"), el("p", { class: (alarm && "alarm") || (stays && "stays") }, text, stays && el("button", { onclick: close }, "Close")));
  if (!stays) toastTimer = setTimeout(close, alarm ? 15000 : 4000);
}

/** The browser's own storage, which it may refuse. */
const kept = {
  read(key, storage = "localStorage") {
    try {
      return JSON.parse(window[storage].getItem(`findling:${key}`));
    } catch {
      return null;
    }
  },
  write(key, value, storage = "localStorage") {
    try {
      window[storage].setItem(`findling:${key}`, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },
};
