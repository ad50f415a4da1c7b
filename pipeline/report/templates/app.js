// Draws the view that the URL names, again after every change, and keeps focus and scroll.

const main = $("main");
const scrolls = new Map();
const SCROLLERS = [".facts", ".legend", ".object-rows"];
let isDrawing = false;
let isDrawDue = false;
let isPressed = false;

const byFocus = (key) => key && $(`[data-focus="${CSS.escape(key)}"]`, main);

function draw({ isNewPage = false } = {}) {
  const active = document.activeElement;
  const wasInside = main.contains(active) && active !== main;
  const cardAt = $$(".card").indexOf(active.closest(".card"));
  const card = active.closest(".card") && groupById.get(Number(active.closest(".card").dataset.category));
  const wasKept = !active.closest(".dropped");
  const tiles = active.matches(".tile") ? $$(".tile").map(({ dataset }) => dataset.focus) : [];
  const tileAt = tiles.indexOf(active.dataset.focus);
  const [top, innerTops] = [scrollY, SCROLLERS.map((selector) => $(selector)?.scrollTop ?? 0)];
  const wasChosen = stage.chosen;
  if (viewed() || viewName() !== "categories") details(); // the first page does without
  [isDrawing, isDrawDue] = [true, false];
  endWatcher.disconnect();
  fill(main, viewed() ? drawViewer() : currentView().draw());
  isDrawing = false;
  document.body.classList.toggle("viewing", !!viewed());
  if (viewed()) stage.settle();
  drawSidebar();
  drawSelection();
  document.title = `${viewed() ? legible(viewed().image.key) : currentView().title} · findling`;
  scrollTo(0, top);
  SCROLLERS.forEach((selector, at) => $(selector)?.scrollTo(0, innerTops[at]));
  if (viewed() && stage.chosen !== wasChosen) revealChosenRow();
  if (!wasInside) return;
  if (isNewPage && active.matches(".tile")) return main.focus({ preventScroll: true }); // or keys would act on a like of it
  // After a drop the focus stays in place, on the next card. After a merge it follows the group.
  const stays = card?.isDropped && wasKept;
  const heir = `${active.matches(".name-box") ? "name" : "card"}-${card?.id}`;
  const again = stays ? undefined : byFocus(active.dataset.focus) || byFocus(heir);
  const nearTiles = [...tiles.slice(tileAt), ...tiles.slice(0, tileAt).reverse()];
  const next = again || byFocus(nearTiles.find(byFocus)) || $$(".card")[cardAt] || $("main > [data-category]") || main;
  next.focus({ preventScroll: cardAt < 0 });
  if (next.matches("input") && active.matches("input")) {
    if (active.value !== active.defaultValue) next.value = active.value;
    next.setSelectionRange(active.selectionStart, active.selectionEnd);
  }
}

/** Scrolls the list alone, and only as far as needed. */
function revealChosenRow() {
  const [list, row] = [$(".object-rows"), $(".object-rows [aria-pressed=true]")];
  if (row) list.scrollTop = clamp(list.scrollTop, row.offsetTop + row.offsetHeight + 4 - list.clientHeight, row.offsetTop - 4);
}

/** Waits for a click to finish: drawing under a pressed pointer would swallow it. */
function refresh() {
  isDrawDue = true;
  setTimeout(flush);
}

function flush() {
  // A dialog gives the focus back only to the very element that had it.
  if (isDrawDue && !isPressed && !$("dialog[open]")) draw();
}

function navigate() {
  const route = new URLSearchParams(location.hash.slice(1));
  if (String(route) === String(state.route)) return;
  if (document.activeElement.matches(".name-box")) main.focus(); // which keeps what was typed
  const [left, from] = [viewed(), here()];
  if (!left) scrolls.set(link(from), scrollY);
  const place = left && placeInList();
  state.route = route;
  const isSameImage = left && left.image === viewed()?.image;
  if (link(from) !== link(here())) state.visit.clear();
  if (!viewed()) state.visit.delete("opened list");
  if (from.view !== "category" || viewName() !== "category") tour = undefined;
  if (!viewed()) Object.assign(editor, { isDrawing: false, box: undefined });
  if (!viewed()) stage.image = undefined;
  if (!isSameImage) selection.clear();
  $("#toast .stays")?.remove();
  draw({ isNewPage: true });
  if (isSameImage) return;
  scrollTo(0, viewed() ? 0 : (scrolls.get(link(here())) ?? 0));
  if (left && !viewed()) focusItem(place);
  else if (from.view === "category" && !viewed()) byFocus(`card-${from.id}`)?.focus();
  if (!main.contains(document.activeElement)) main.focus({ preventScroll: true });
}

/** Returns to the item that was last viewed, however far down its list that is. */
function focusItem(key) {
  const at = currentView().items?.().findIndex((each) => itemKey(each) === key);
  if (at >= 0 && !byFocus(key) && $("main > [data-grid], .tiles")) {
    choose("length", at + 1);
    draw();
  }
  (byFocus(key) || byFocus("map"))?.focus();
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
for (const dialog of $$("dialog")) dialog.addEventListener("close", flush);
addEventListener("hashchange", navigate);
// The first click of a double-click changes the page, so the second would hit something else.
addEventListener("click", (event) => {
  if (event.detail < 2 || !main.contains(event.target) || event.target.closest("[data-repeats], .tick, [aria-pressed], input")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
addEventListener("click", (event) => {
  const hash = event.target.closest('a[href^="#"]')?.hash;
  if (!hash || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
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
  if (isUnsaved() && !work.isKept) event.preventDefault();
});

state.route = new URLSearchParams(location.hash.slice(1));
draw();
