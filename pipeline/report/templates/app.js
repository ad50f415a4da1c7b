// Draws the view that the URL names, again after every change, and keeps focus and scroll.

const main = $("main");
const scrolls = new Map();
let isDrawing = false;
let isDrawDue = false;
let isPressed = false;

const byFocus = (key) => key && $(`[data-focus="${CSS.escape(key)}"]`, main);

function draw() {
  const active = document.activeElement;
  const wasInside = main.contains(active) && active !== main;
  const cardAt = $$(".card").indexOf(active.closest(".card"));
  const card = active.closest(".card") && groupById.get(Number(active.closest(".card").dataset.category));
  const wasKept = !active.closest(".dropped");
  const [top, sideTop] = [scrollY, $(".facts, .legend")?.scrollTop];
  [isDrawing, isDrawDue] = [true, false];
  endWatcher.disconnect();
  fill(main, viewed() ? drawViewer() : currentView().draw());
  isDrawing = false;
  drawSidebar();
  document.title = `${viewed() ? legible(viewed().image.key) : currentView().title} · findling`;
  scrollTo(0, top);
  $(".facts, .legend")?.scrollTo(0, sideTop ?? 0);
  if (!wasInside) return;
  // After a drop the focus stays in place, on the next card. After a merge it follows the group.
  const stays = card?.isDropped && wasKept;
  const heir = `${active.matches(".name-box") ? "name" : "card"}-${card?.id}`;
  const again = stays ? undefined : byFocus(active.dataset.focus) || byFocus(heir);
  const next = again || $$(".card")[cardAt] || $("main > [data-category]") || main;
  next.focus({ preventScroll: cardAt < 0 });
  if (next.matches("input") && active.matches("input")) {
    if (active.value !== active.defaultValue) next.value = active.value;
    next.setSelectionRange(active.selectionStart, active.selectionEnd);
  }
}

/** Waits for a click to finish: drawing under a pressed pointer would swallow it. */
function refresh() {
  isDrawDue = true;
  setTimeout(flush);
}

function flush() {
  if (isDrawDue && !isPressed) draw();
}

function navigate() {
  const route = new URLSearchParams(location.hash.slice(1));
  if (String(route) === String(state.route)) return;
  if (document.activeElement.matches(".name-box")) main.focus(); // which keeps what was typed
  const [left, from] = [viewed(), here()];
  if (!left) scrolls.set(link(from), scrollY);
  Object.assign(state, { route, pointed: undefined });
  draw();
  scrollTo(0, viewed() ? 0 : (scrolls.get(link(here())) ?? 0));
  if (left && !viewed()) focusItem(left);
  else if (from.view === "category" && !viewed()) byFocus(`card-${from.id}`)?.focus();
  if (!main.contains(document.activeElement)) main.focus({ preventScroll: true });
}

/** Returns to the item that was last viewed, however far down its list that is. */
function focusItem(item) {
  const at = currentView().items?.().findIndex((each) => itemKey(each) === itemKey(item));
  if (at >= 0 && !byFocus(itemKey(item)) && $("main > [data-grid], .tiles")) {
    choose("length", at + 1);
    draw();
  }
  (byFocus(itemKey(item)) || byFocus("map"))?.focus();
}

// These two, and so links, do not wait for the hashchange event, which the next key could overtake.
function go(hash) {
  location.hash = hash;
  navigate();
}

function replaceRoute(hash) {
  location.replace(hash);
  navigate();
}

main.addEventListener("pointerdown", ({ target }) => (isPressed = !target.matches("select")));
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(type, () => {
    isPressed = false;
    setTimeout(flush);
  });
}
// A timer could be overtaken by the next key, which must meet the page as it now should be.
for (const type of ["keydown", "keyup", "input"]) addEventListener(type, flush);
addEventListener("hashchange", navigate);
addEventListener("click", (event) => {
  const hash = event.target.closest('a[href^="#"]')?.hash;
  if (!hash || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(hash);
});
addEventListener("storage", ({ key }) => {
  if (key !== `findling:${DRAFT}`) return; // another tab has changed the names
  adoptDraft();
  refresh();
});
addEventListener("beforeunload", (event) => {
  document.activeElement.blur();
  if (isUnsaved() && !edits.isKept) event.preventDefault();
});

state.route = new URLSearchParams(location.hash.slice(1));
draw();
