// One image, with its objects, its source and what resembles it.

const SIMILAR = 12;
const ROWS = 100;

function viewed() {
  const image = imageById.get(state.route.get("image"));
  const object = image?.objects.find(({ id }) => String(id) === state.route.get("object"));
  return image && { image, object };
}

/** The list that the image was opened from, or all images if it is not in that list. */
function sequence() {
  const { image, object } = viewed();
  const items = currentView().items?.() ?? [];
  const at = items.findIndex((item) => item.image === image && (!item.object || item.object === object));
  return at < 0 ? { items: images.map((each) => ({ image: each })), at: image.index } : { items, at };
}

/** Steps are not added to the browser's history, so Back still leads to the list. */
function stepImage(by) {
  const { items, at } = sequence();
  if (items[at + by]) replaceRoute(linkTo(items[at + by]));
}

/** Choosing another of the image's objects keeps its place in the list. */
function selectedObject() {
  const { image, object } = viewed();
  const wanted = [state.pointed, object, ...image.objects];
  return wanted.find((each) => each?.image === image && isShown(each));
}

function point(object) {
  state.pointed = object;
  refresh();
}

function stepObject(by) {
  const shown = viewed().image.objects.filter(isShown);
  point(shown.at((shown.indexOf(selectedObject()) + by) % shown.length));
}

function objectRow(object, isSelected) {
  const [group, [x0, y0, x1, y1]] = [groupOf(object), object.box];
  return el(
    "button",
    { onclick: () => point(object), "aria-pressed": String(isSelected), "data-focus": `row-${object.id}` },
    cutOut(object, "row"),
    el("span", {}, dot(group), nameText(group), el("small", {}, `${x1 - x0} × ${y1 - y0} at ${x0}, ${y0}`)),
    el("strong", {}, hundredths(object.level)),
  );
}

/** An image may have thousands of objects, so only the page of rows with the selected one is drawn. */
function objectRows(shown, selected) {
  const first = ROWS * Math.floor(shown.indexOf(selected) / ROWS);
  const rows = shown.slice(first, first + ROWS).map((object) => objectRow(object, object === selected));
  const next = button("Next rows", "next-rows", () => point(shown[first + ROWS] ?? shown[0]), { class: "link" });
  const range = el("span.quiet", {}, `${number(first + 1)} to ${number(first + rows.length)}`);
  return [grid("object-rows", rows), shown.length > ROWS && el("div.row", {}, range, next)];
}

function similarTo(object) {
  const [similar, similarity] = ["similar", "similarity"].map((name) => details()?.[name][object.index] ?? []);
  const tiles = similar
    .map((index, at) => [objects[index], `${similarity[at]}% alike`])
    .filter(([other]) => isShown(other))
    .slice(0, SIMILAR)
    .map(([other, caption]) => objectTile(other, caption, "similar-"));
  const group = groupOf(object);
  const all = el("a", { href: groupLink(group), "data-focus": "its-category" }, "All of ", nameText(group));
  return [
    el("div.row", {}, el("h2", {}, "Similar objects", isSample && " in the sample"), all),
    tiles.length ? grid("similar", tiles) : el("p.quiet", {}, "None in another image at this score."),
  ];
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
  const [{ image }, selected, { items, at }] = [viewed(), selectedObject(), sequence()];
  const shown = image.objects.filter(isShown);
  const hidden = [
    image.objects.some((object) => !reaches(object)) && "more at a lower score",
    image.objects.some((object) => reaches(object) && !isShown(object)) && "some dropped",
  ].filter(Boolean);
  const duplicates = duplicatesByGroup.get(image.duplicateGroup)?.filter((other) => other !== image) ?? [];
  const step = (label, by) =>
    button(label, label, () => stepImage(by), { "aria-disabled": String(!items[at + by]) });
  const onclick = ({ target }) => {
    const id = target.closest("[data-object]")?.dataset.object;
    if (id) point(shown.find((object) => String(object.id) === id));
  };
  const position = el("span.position", {}, `${number(at + 1)} of ${number(items.length)}`);
  return [
    topBar(currentView().title, link(here()), layerToggles(), position, step("Previous", -1), step("Next", 1)),
    el("h1.key", {}, pathText(image.key)),
    sourceLine(image),
    image.problem && notice(legible(image.problem)),
    isBelowFloor() && sampleNotice(),
    el(
      "div.viewer",
      {},
      el("div.stage", { onclick }, scene(image, selected, "stage")),
      el(
        "div.facts",
        {},
        el("div.row", {}, el("h2", {}, counted(shown.length, "object")), el("span.quiet", {}, hidden.join("; "))),
        shown.length
          ? objectRows(shown, selected)
          : el("p.quiet", {}, `None is kept at a score of ${hundredths(state.level)}.`),
        selected && similarTo(selected),
      ),
    ),
    duplicates.length && [
      el("h2", {}, counted(image.duplicateCount - 1, "near-duplicate")),
      grid("images", duplicates.slice(0, 12).map((duplicate) => duplicateTile(duplicate, "duplicate-"))),
    ],
  ];
}
