// One image, with its objects, its source and what resembles it.

const SIMILAR = 12;
const ROWS = 100;

function viewed() {
  const image = imageById.get(state.route.get("image"));
  const object = image?.objects.find(({ id }) => String(id) === state.route.get("object"));
  return image && { image, object };
}

/** The list that the image was opened from. It stays as it was until the reader goes back to it. */
function sequence() {
  const items = whileOpen("opened list", () => currentView().items?.() ?? []);
  const wanted = [state.route.get("at"), itemKey(viewed()), itemKey({ image: viewed().image })];
  const keys = items.map(itemKey);
  const at = wanted.map((key) => keys.indexOf(key)).find((index) => index >= 0);
  if (at !== undefined) return { items, at, title: currentView().title };
  if (!items.length) state.visit.delete("opened list"); // it may be waiting for the details
  return { items: images.map((image) => ({ image })), at: viewed().image.index, title: "all images" };
}

let openedPlace;
const placeInList = () => openedPlace;

/** Steps are not added to the browser's history, so Back still leads to the list. */
function stepImage(by) {
  const { items, at } = sequence();
  if (items[at + by]) replaceRoute(linkTo(items[at + by]));
}

/** The object in the address is shown even if it is dropped, rejected or under the slider. */
const chosenObject = () => viewed().object ?? viewed().image.objects.find(isShown);
const isOnStage = (object) => isShown(object) || state.leftOut || object === viewed().object;

const point = (object) => object && replaceRoute(linkTo(itemOf(object), placeInList()));

function stepObject(by) {
  const { shown, chosen } = stage;
  point(shown.at((shown.indexOf(chosen) + by) % shown.length));
}

function whyLeftOut(object) {
  if (object.isRejected) return "Rejected";
  return groupOf(object).isDropped ? "Its category is dropped" : "Under the least score";
}

function objectRow(object, isChosen) {
  const [group, [x0, y0, x1, y1]] = [groupOf(object), object.box.map(Math.round)];
  const onclick = (event) => {
    clickTile(event);
    if (!event.defaultPrevented) point(object);
  };
  const facts = isShown(object) ? `${x1 - x0} × ${y1 - y0} at ${x0}, ${y0}` : whyLeftOut(object);
  return el(
    "button",
    { onclick, "aria-pressed": String(isChosen), "data-focus": `row-${object.id}`, "data-object": object.id, class: !isShown(object) && "left-out" },
    cutOut(object, "row"),
    el("span", {}, dot(group), nameText(group), el("small", {}, facts)),
    el("strong", {}, scoreText(object)),
  );
}

/** An image may have thousands of objects, so only the page of rows with the chosen one is drawn. */
function objectRows(shown, chosen) {
  const first = ROWS * Math.floor(Math.max(0, shown.indexOf(chosen)) / ROWS);
  const rows = shown.slice(first, first + ROWS).map((object) => objectRow(object, object === chosen));
  const next = button("Next rows", "next-rows", () => point(shown[first + ROWS] ?? shown[0]), { class: "link", "data-repeats": "" });
  const range = el("span.quiet", {}, `${number(first + 1)} to ${number(first + rows.length)}`);
  return [grid("object-rows", rows), shown.length > ROWS && el("div.row", {}, range, next)];
}

function corrections(object) {
  const act = (label, key, action) => button([label, " ", kbd(key)], `act-${key}`, () => withObjects(action), { "aria-label": label });
  return el(
    "div.buttons",
    {},
    act("Move", "g", askMove),
    act("Confirm", "c", confirmAsRight),
    act(object.isRejected ? "Restore" : "Reject", "x", rejectOrRestore),
  );
}

function similarTo(object) {
  const likeness = (other) => cosine(vectorOf(object), vectorOf(other));
  const others = vectorOf(object) ? found.filter((other) => other.image !== object.image && isShown(other)) : [];
  const tiles = highestFirst(others, likeness)
    .slice(0, SIMILAR)
    .map((other) => objectTile(other, `${Math.round(100 * likeness(other))}% alike`, "similar-"));
  const group = groupOf(object);
  const all = el("a", { href: groupLink(group), "data-focus": "its-category" }, "All of ", nameText(group));
  const none = object.foundBox ? "None in another image at this score." : "A drawn box has none until findling is taught.";
  return [
    el("div.row", {}, el("h2", {}, "Similar objects", isSample && " in the sample"), all),
    tiles.length ? grid("similar", tiles) : el("p.quiet", {}, none),
  ];
}

function stageTools() {
  const zoom = (label, key, name, action) => button(label, name, action, { "aria-label": name, title: `${name} (${key})`, "data-key": key, "data-repeats": "" });
  const name = editor.name ? `as ${legible(editor.name)}` : "as…";
  return el(
    "div.tools.stage-tools",
    {},
    button(["Draw ", kbd("w")], "draw", toggleDrawing, { "aria-pressed": String(editor.isDrawing), "aria-label": "Draw" }),
    editor.isDrawing && button(name, "drawn-name", () => askDrawnName(), { title: "The name for new boxes (n)" }),
    layerToggles(),
    toggle("Left out", state, "leftOut"),
    el("span.gap"),
    zoom("−", "-", "Zoom out", () => zoomStage(1 / 1.6)),
    zoom("+", "+", "Zoom in", () => zoomStage(1.6)),
    zoom("Object", "z", "Zoom to the object", () => stage.chosen && zoomTo(stage.chosen)),
    zoom("Fit", "0", "Fit the whole image", () => zoomStage(0)),
  );
}

function sourceLine(image) {
  const copy = () =>
    navigator.clipboard.writeText(sourceOf(image)).then(
      () => toast("Copied the path."),
      () => toast("The browser would not copy it. Select the path instead.", { alarm: true }),
    );
  const facts = [sizeText(image), image.note];
  return el(
    "p.source",
    {},
    pathText(sourceOf(image)),
    navigator.clipboard && button("Copy", "copy", copy, { class: "link" }),
    el("span", {}, facts.filter(Boolean).join(" · ")),
  );
}

function drawViewer() {
  const [{ image }, chosen, { items, at, title }] = [viewed(), chosenObject(), sequence()];
  openedPlace = itemKey(items[at]);
  const [shown, kept] = [image.objects.filter(isOnStage), image.objects.filter(isShown).length];
  setStage(image, shown, chosen);
  const hint = editor.isDrawing ? "Drag to draw a box. Esc ends drawing." : "Scroll to zoom, drag to pan, Shift-drag to select, and pull a handle to adjust.";
  const leftOut = image.objects.length - kept;
  const duplicates = duplicatesByGroup.get(image.duplicateGroup)?.filter((other) => other !== image) ?? [];
  const step = (label, by) =>
    button(label, label, () => stepImage(by), { "aria-disabled": String(!items[at + by]), "data-repeats": "" });
  const where = `${items[at].image === image ? "" : "Came from "}${number(at + 1)} of ${number(items.length)} in ${title}`;
  return [
    topBar(currentView().title, link(here()), el("span.position", {}, where), step("Previous", -1), step("Next", 1)),
    el("h1.key", {}, pathText(image.key)),
    sourceLine(image),
    image.problem && notice(legible(image.problem)),
    isBelowFloor() && sampleNotice(),
    el(
      "div.viewer",
      {},
      el("div.board", {}, stageTools(), stage.node, el("p.quiet", {}, hint)),
      el(
        "div.facts",
        {},
        el("div.row", {}, el("h2", {}, counted(kept, "object")), el("span.quiet", {}, leftOut && `${number(leftOut)} more left out`)),
        chosen && corrections(chosen),
        shown.length
          ? objectRows(shown, chosen)
          : el("p.quiet", {}, `None is kept at a score of ${hundredths(state.level)}.`),
        chosen && similarTo(chosen),
      ),
    ),
    duplicates.length && [
      el("h2", {}, counted(image.duplicateCount - 1, "near-duplicate")),
      grid("images", duplicates.slice(0, 12).map((duplicate) => duplicateTile(duplicate, "duplicate-"))),
    ],
  ];
}
