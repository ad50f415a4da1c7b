// The keyboard. index.html lists these keys for the reader.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** The category that the focus is in, or else the first that is in view. */
function categoryAtHand() {
  const isInView = (card) => card.getBoundingClientRect().bottom > 80;
  return document.activeElement.closest("[data-category]") ?? $$("[data-category]").find(isInView);
}

/** Merging and dropping need more than a guess at which card is meant. */
function pressInCategory(key) {
  const card = document.activeElement.closest("[data-category]") ?? $("main > [data-category]");
  if (card) $(`[data-key="${key}"]`, card)?.click();
}

const press = (selector) => () => $(selector)?.click();

function goBack() {
  if ($("#toast .stays")) fill($("#toast"));
  else if (selection.size) clearSelection();
  else if ($(".back")) go($(".back").hash);
}

function nameSomething() {
  if (viewed()) return editor.isDrawing ? askDrawnName() : withObjects(askMove);
  const holder = categoryAtHand() ?? document.activeElement.closest(".part") ?? $(".part");
  if (holder) startNaming(holder);
}

/** Held down, these would run on through one category or object after another. */
const ONCE = new Set(["d", "x", "Delete", "c", "s", "w"]);

const SHORTCUTS = {
  ...Object.fromEntries(tabs.filter((view) => view !== "review").map((view, at) => [at + 1, () => go(link({ view }))])),
  q: () => go(link({ view: "review" })),
  "[": () => setLevel(state.level - 1),
  "]": () => setLevel(state.level + 1),
  "/": () => $('[data-focus="filter"]')?.focus(),
  "?": press("#help"),
  Escape: goBack,
  t: switchTheme,
  n: nameSomething,
  m: () => pressInCategory("m"),
  d: () => pressInCategory("d"),
  a: selectAll,
  g: press("#move"),
  c: press("#confirm"),
  x: press("#reject"),
  Delete: press("#reject"),
  w: () => viewed() && toggleDrawing(),
  e: () => viewed() && stage.chosen && startBoxByKeys(stage.chosen),
  h: press('[data-focus="leftOut"]'),
  z: press('[data-key="z"]'),
  u: undo,
  r: redo,
  s: saveNames,
  o: press("#load"),
  j: () => viewed() && stepObject(1),
  k: () => viewed() && stepObject(-1),
  b: press('[data-focus="boxes"]'),
  v: press('[data-focus="masks"]'),
  p: () => (map.canvas.isConnected ? byFocus("pictures").click() : pressInCategory("p")),
  "+": press('[data-key="+"]'),
  "=": press('[data-key="+"]'),
  "-": press('[data-key="-"]'),
  0: press('[data-key="0"]'),
};

function stepInGrid(tile, [right, down], isSelecting) {
  const tiles = [...tile.parentElement.children];
  const columns = tiles.filter(({ offsetTop }) => offsetTop === tiles[0].offsetTop).length;
  const at = tiles.indexOf(tile) + right + down * columns;
  const next = tiles[Math.min(at, tiles.length - 1)];
  next?.focus();
  if (!next || !isSelecting || !objectIn(tile)) return;
  lastTicked = objectIn(tile);
  tick(next, true);
}

/** Returns whether the arrow was used. */
function followArrow(target, direction, isSelecting) {
  const [right] = direction;
  const isInList = target.matches("[data-grid] > *, .card");
  const first = $("main .card, main [data-grid] > *");
  if (viewed() && right && (!isInList || target.matches(".object-rows > *"))) stepImage(right);
  else if (isInList) stepInGrid(target, direction, isSelecting);
  else if (map.canvas.isConnected) {
    map.canvas.focus();
    stepOnMap(direction);
  } else if (first && !viewed() && target.matches("body, main, main > [data-category]")) first.focus();
  else return false;
  return true;
}

addEventListener("keydown", (event) => {
  const { key, target } = event;
  // Many keyboards make brackets with AltGr or Option.
  const isChord = event.metaKey || ((event.ctrlKey || event.altKey) && !"[]".includes(key));
  const isTyping = target.matches("input:not([type=range]), select");
  const isFree = !isTyping && !$("dialog[open]");
  if (isFree && (event.ctrlKey || event.metaKey) && ["z", "y"].includes(key.toLowerCase())) {
    event.preventDefault();
    return key === "z" && !event.shiftKey ? undo() : redo();
  }
  if (isChord || event.defaultPrevented || event.isComposing) return;
  if (isFree && viewed() && keyOnStage(event)) {
    event.preventDefault();
  } else if (isFree && key === " " && (objectIn(target) || (viewed() && target.matches("main, .stage")))) {
    event.preventDefault();
    if (objectIn(target)) tick(target, event.shiftKey);
    else if (stage.chosen) setSelected([stage.chosen], !selection.has(stage.chosen));
  } else if (isTyping) {
    const isLeaving = key === "Escape" || (key === "Enter" && target.matches("input"));
    if (isLeaving && main.contains(target)) main.focus({ preventScroll: true });
    if (key === "Escape") target.closest("dialog")?.close();
  } else if (key in ARROWS) {
    const isOwn = target.matches("input") || ($("dialog[open]") && !target.matches("[data-grid] > *"));
    if (!isOwn && followArrow(target, ARROWS[key], event.shiftKey)) event.preventDefault();
  } else if (key === "Enter" && target.matches(".card")) {
    go($(".open", target).hash);
  } else if (Object.hasOwn(SHORTCUTS, key) && !$("dialog[open]")) {
    event.preventDefault();
    if (!(event.repeat && ONCE.has(key))) SHORTCUTS[key]();
  }
});

addEventListener("focusin", ({ target }) => {
  if (target.matches("[data-grid] > *")) enterable(target.parentElement, target);
});

for (const dialog of $$("dialog")) {
  dialog.onclick = ({ target, clientX: x, clientY: y }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    if (target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
  };
}
