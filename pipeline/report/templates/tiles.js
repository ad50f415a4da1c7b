// The components that views share: cut-outs, images with their objects, and long lists of them.

const OUTLINE_UNITS = 200; // as in drawing.py
const SMALL_SHARE = 0.08; // of the image's longer side: thick lines would hide such an object
const MAX_TAGS = 6;
const loadedPictures = new Map();

/** Pictures are reused from one drawing of a view to the next, so that none blinks. */
function picture(src, place = "") {
  const key = `${place} ${src}`;
  if (!loadedPictures.has(key)) {
    loadedPictures.set(key, el("img", { loading: "lazy", alt: "", src }));
  }
  return loadedPictures.get(key);
}

const dot = (group) => el("span.dot", { style: `--colour: ${group.colour}` });
const nameText = (group) => el("bdi.name", {}, legible(group.name));
const groupLink = (group) => link({ view: "category", id: group.id });

const hasOwnCutOut = (object) => object.hasCutOut && String(object.box) === String(object.foundBox);

/** An object keeps its mask while its box is much as it was found. */
const outlineOf = (object) => iou(object.foundBox, object.box) >= SAME_IOU && window.findlingDetails?.outline[object.index];

function onBox([x0, y0, x1, y1]) {
  return `translate(${x0} ${y0}) scale(${(x1 - x0) / OUTLINE_UNITS} ${(y1 - y0) / OUTLINE_UNITS})`;
}

/** The part of its image that an object's cut-out shows, as in drawing.py: left, top, width, height. */
function regionOf({ box: [x0, y0, x1, y1], image }) {
  const margin = Math.max(1, 0.06 * Math.max(x1 - x0, y1 - y0));
  const [left, top] = [Math.max(0, x0 - margin), Math.max(0, y0 - margin)];
  return [left, top, Math.min(image.width, x1 + margin) - left, Math.min(image.height, y1 + margin) - top];
}

/** For an object with no file of its own: its part of the image, under a veil with a hole for it. */
function cropped(object, place) {
  const [{ image }, [left, top, width, height]] = [object, regionOf(object)];
  const [whole, side] = [picture(sharpFile(image), `${place} ${object.id}`), Math.max(width, height)];
  const sized = (across, down) => `width: ${100 * across}%; height: ${100 * down}%;`;
  whole.style.cssText = `left: ${(-100 * left) / width}%; top: ${(-100 * top) / height}%; ${sized(image.width / width, image.height / height)}`;
  const hole = outlineOf(object) || `M0 0H${OUTLINE_UNITS}V${OUTLINE_UNITS}H0z`;
  const veil = el("path", { d: `M-9999 -9999H9999V9999H-9999z${hole}`, transform: onBox(object.box) });
  return el("span.crop", { style: sized(width / side, height / side) }, whole, el("svg", { viewBox: `${left} ${top} ${width} ${height}`, preserveAspectRatio: "none" }, veil));
}

function cutOut(object, place) {
  if (object.image.problem) return el("span.cut-out", {}, "no picture");
  return el("span.cut-out", {}, hasOwnCutOut(object) ? picture(cutOutFile(object), place) : cropped(object, place));
}

function describe(object) {
  const score = object.edit ? scoreText(object) : `score ${scoreText(object)}`;
  return legible(`${groupOf(object).name}, ${score}, ${object.image.key}`);
}

function objectTile(object, caption, place = "") {
  const [item, title] = [itemOf(object), describe(object)];
  const classes = [object.isFixed && "fixed", object.isRejected && "rejected", selection.has(object) && "ticked"];
  const marks = { "data-focus": place + itemKey(item), "data-object": object.id, class: classes.filter(Boolean).join(" ") };
  return el(
    "a.tile",
    { href: linkTo(item, viewed() && placeInList()), title, "aria-label": title, onclick: clickTile, ...marks },
    cutOut(object, place),
    el("span.tick", { title: "Select" }),
    caption && el("span.caption", {}, caption),
  );
}

function shape(object) {
  const [x0, y0, x1, y1] = object.box;
  const box = { x: x0, y: y0, width: x1 - x0, height: y1 - y0 };
  const d = state.masks && outlineOf(object);
  const isSmall = Math.sqrt(areaOf(object.box)) < SMALL_SHARE * Math.max(object.image.width, object.image.height);
  return el(
    "g",
    { style: `--colour: ${groupOf(object).colour}`, class: isSmall && "small", "data-object": object.id },
    d && el("path", { d, transform: onBox(object.box) }),
    state.boxes && [!isSmall && el("rect.rim", box), el("rect", box)],
  );
}

/** The image under its objects' boxes and masks. */
function scene(image, place) {
  return el(
    "span.scene",
    {},
    image.problem ? el("span.absent", {}, "no picture") : picture(imageFile(image), place),
    el(
      "svg",
      { viewBox: `0 0 ${image.width} ${image.height}`, "aria-hidden": "true" },
      image.objects.filter(isShown).map(shape),
    ),
  );
}

function imageTile(image, place = "", caption) {
  const counts = new Map();
  for (const group of image.objects.filter(isShown).map(groupOf)) {
    counts.set(group, (counts.get(group) ?? 0) + 1);
  }
  const tags = [...counts].slice(0, MAX_TAGS).map(([group, count]) =>
    el("span", {}, dot(group), nameText(group), count > 1 && ` × ${count}`),
  );
  if (counts.size > MAX_TAGS) tags.push(el("span", {}, `and ${counts.size - MAX_TAGS} more`));
  return el(
    "a.image-tile",
    { href: linkTo({ image }, viewed() && placeInList()), "data-focus": place + itemKey({ image }) },
    scene(image, place),
    pathText(image.key),
    el("span.tags", {}, caption ?? (tags.length ? tags : "no object")),
  );
}

/** Arrows move within a grid, and Tab passes it in one step. */
function grid(className, tiles) {
  return enterable(el(`div.${className}`, { "data-grid": "" }, tiles));
}

function enterable(container, entry = container.firstElementChild) {
  for (const tile of container.children) tile.tabIndex = tile === entry ? 0 : -1;
  return container;
}

const endWatcher = new IntersectionObserver(
  (ends) => ends.forEach((end) => end.isIntersecting && end.target.click()),
  { rootMargin: "400px" },
);

/** Fills `container` a page at a time, as its end comes into view. */
function paged(container, items, draw, pageSize, key = "length", { byItself = true } = {}) {
  const more = el("button.more", { onclick: () => grow(container.children.length + pageSize) });
  function grow(length) {
    choose(key, Math.max(length, choice(key, 0)));
    container.append(...items.slice(container.children.length, length).map((each) => draw(each)));
    if ("grid" in container.dataset) enterable(container, $(":focus", container) ?? undefined);
    const left = items.length - container.children.length;
    more.textContent = `Show more (${number(left)} left)`;
    more.hidden = !left;
    endWatcher.unobserve(more); // observing anew reports an end that is still in view
    if (byItself) endWatcher.observe(more);
  }
  grow(Math.max(pageSize, choice(key, 0)));
  return [container, more];
}

function filterBox(label) {
  const oninput = (event) => {
    choose("filter", event.target.value);
    choose("length", 0);
    if (!event.isComposing) refresh();
  };
  const text = { placeholder: label, "aria-label": label, value: choice("filter", "") };
  const events = { oninput, oncompositionend: oninput };
  return el("input", { type: "search", "data-focus": "filter", ...text, ...events });
}

/** `options` maps each option's label to what it stands for; `picked` gives the latter. */
function menu(label, options) {
  const onchange = (event) => {
    choose(label, event.target.value);
    choose("length", 0);
    refresh();
  };
  const option = (name) => el("option", { selected: name === choice(label) }, name);
  const attributes = { "aria-label": label, "data-focus": label, onchange };
  return el("select", attributes, Object.keys(options).map(option));
}

const picked = (label, options) => options[choice(label, Object.keys(options)[0])];

function toggle(label, holder, key) {
  const flip = () => {
    holder[key] = !holder[key];
    refresh();
  };
  return button(label, key, flip, { "aria-pressed": String(holder[key]) });
}

const layerToggles = () => [
  toggle("Boxes", state, "boxes"),
  data.hasMasks && toggle("Masks", state, "masks"),
];

const isBelowFloor = () =>
  data.categories.some(({ levels }) => levels.some((at) => state.level <= at && at < data.floor));

/** A notice that the gallery shows only a sample, if it does. */
function sampleNotice() {
  const isLow = isBelowFloor();
  if (!isSample && !isLow) return null;
  return notice(
    el("strong", {}, "The pictures are a sample. "),
    isSample && `They show ${number(images.length)} of the ${number(data.imageCount)} images. `,
    isLow && `Objects that score under ${hundredths(data.floor)} are not drawn. `,
    "Counts cover the whole collection, and names apply to all of it. ",
    editsElsewhere && `They leave out ${counted(editsElsewhere, "correction")} in other images, which Save keeps. `,
    "For more, run ",
    el("code", {}, `findling report --${isLow ? "min-score" : "max-images"}`),
    ".",
  );
}

function noObjects() {
  if (groupsBySize({ dropped: true }).length) {
    return nothing("Every category is dropped", "Restore one under Categories.");
  }
  const best = data.bestLevels.findLastIndex(Boolean);
  if (best < 0) return nothing("No object was found", "The images are still under Images.");
  const advice = `The best scores ${hundredths(best)}: lower the slider to see it.`;
  return nothing(`No object scores at least ${hundredths(state.level)}`, advice);
}
