// The viewer's picture, which zooms and pans. Its elements are kept when the view is redrawn.

const MAX_LABELS = 60;
const HANDLES = { nw: [0, 0], n: [0.5, 0], ne: [1, 0], e: [1, 0.5], se: [1, 1], s: [0.5, 1], sw: [0, 1], w: [0, 0.5], move: [0.5, 0.5] };

const stage = {
  image: undefined,
  chosen: undefined,
  /** 1 shows the whole image. */
  zoom: 1,
  /** In the image's pixels, like every box. */
  centre: [0, 0],
  shown: [],
  shapes: new Map(),
  picture: el("span.backdrop"),
  svg: el("svg", { "aria-hidden": "true" }),
  marks: el("span.marks", { "aria-hidden": "true" }),
};
stage.node = el(
  "div.stage.scene",
  { tabindex: 0, role: "application", "aria-label": "The image and its objects", "data-focus": "stage" },
  [stage.picture, stage.svg, stage.marks],
);

const stageSize = () => [stage.node.clientWidth, stage.node.clientHeight];
const imageSize = () => [stage.image.width, stage.image.height];
/** Screen pixels for each of the image's. The margin keeps handles at its edges within reach. */
const stageScale = (zoom = stage.zoom) => zoom * Math.min(...stageSize().map((length, axis) => Math.max(1, length - 16) / imageSize()[axis]));

/** The part of the image's plane that is in view. */
function viewBox() {
  const halves = stageSize().map((length) => length / 2 / stageScale());
  return [-1, 1].flatMap((side) => stage.centre.map((at, axis) => at + side * halves[axis]));
}

function imagePoint({ clientX, clientY }) {
  const [{ left, top }, [x0, y0], scale] = [stage.node.getBoundingClientRect(), viewBox(), stageScale()];
  return [x0 + (clientX - left) / scale, y0 + (clientY - top) / scale];
}

function lookAt(centre, zoom = stage.zoom) {
  stage.zoom = clamp(zoom, 1, Math.max(8, 32 / stageScale(1)));
  stage.centre = centre.map((at, axis) => {
    const margin = Math.min(imageSize()[axis] / 2, (stageSize()[axis] - 16) / 2 / stageScale());
    return clamp(at, margin, imageSize()[axis] - margin);
  });
  paintStage();
}

const middleOf = ([x0, y0, x1, y1]) => [(x0 + x1) / 2, (y0 + y1) / 2];
const isInView = (box) => iou(box, viewBox()) > 0;

function zoomStage(factor, about) {
  about ??= stage.chosen && isInView(stage.chosen.box) ? middleOf(stage.chosen.box) : stage.centre;
  const [before, centre] = [stage.zoom, stage.centre];
  lookAt(centre, before * factor);
  lookAt(centre.map((at, axis) => about[axis] + ((at - about[axis]) * before) / stage.zoom));
}

function zoomTo({ box }, share = 0.4) {
  const fits = stageSize().map((length, axis) => (share * length) / (box[axis + 2] - box[axis]));
  lookAt(middleOf(box), Math.min(...fits) / stageScale(1));
}

/** Shapes are only made anew when they change, so that choosing among a thousand is quick. */
function setStage(image, shown, chosen) {
  const [isNew, isChosenAnew] = [image !== stage.image, chosen !== stage.chosen];
  Object.assign(stage, { image, shown, chosen });
  if (isNew) Object.assign(stage, { zoom: 1, shapes: new Map() });
  if (isNew) editor.box = undefined;
  const nodes = shown.toSorted((a, b) => areaOf(b.box) - areaOf(a.box)).map((object) => {
    const looks = [object.box, groupOf(object).colour, state.boxes, state.masks && !!details()].join();
    if (stage.shapes.get(object)?.looks !== looks) stage.shapes.set(object, { looks, node: shape(object) });
    const { node } = stage.shapes.get(object);
    node.classList.toggle("selected", object === chosen);
    node.classList.toggle("left-out", !isShown(object));
    return node;
  });
  if (nodes.length !== stage.svg.children.length || nodes.some((node, at) => node !== stage.svg.children[at])) fill(stage.svg, nodes);
  /** To be called once the stage is in the page, and so has a size. */
  stage.settle = () => {
    lookAt(isNew ? middleOf([0, 0, ...imageSize()]) : stage.centre);
    if (!chosen || !isChosenAnew) return;
    const isTiny = Math.sqrt(areaOf(chosen.box)) * stageScale() < 32;
    if (isNew && isTiny && viewed().object) zoomTo(chosen, 0.12);
    else if (!isInView(chosen.box)) lookAt(middleOf(chosen.box));
  };
}

function paintStage() {
  if (!stage.node.isConnected) return;
  const [[left, top, right, bottom], scale, { image, chosen }] = [viewBox(), stageScale(), stage];
  const place = ([x0, y0, x1, y1]) =>
    `left: ${(x0 - left) * scale}px; top: ${(y0 - top) * scale}px; width: ${(x1 - x0) * scale}px; height: ${(y1 - y0) * scale}px;`;
  stage.svg.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
  stage.picture.style.cssText = place([0, 0, ...imageSize()]);
  const files = [imageFile(image), image.hasZoomed && sharpFile(image)].filter(Boolean);
  const layers = image.problem ? [el("span.absent", {}, "no picture")] : files.map((file) => picture(file, "stage"));
  if (stage.picture.firstChild !== layers[0]) fill(stage.picture, layers);
  stage.node.classList.toggle("crowded", stage.shown.length > MAX_LABELS);
  stage.node.classList.toggle("near", stage.zoom >= 2.5);
  stage.node.classList.toggle("drawing", editor.isDrawing);

  const isLabelled = (object) => (object.box[2] - object.box[0]) * scale > 56 && iou(object.box, [left, top, right, bottom]);
  const large = state.boxes ? stage.shown.filter((object) => object !== chosen && isLabelled(object)) : [];
  const label = (object) =>
    el("span.mark", { style: `${place(object.box)} --colour: ${groupOf(object).colour}`, class: object === chosen && "own" },
      el("span.label", { class: (object.box[1] - top) * scale < 20 && "inside" }, object.isFixed && "✓ ", object.isRejected && "✕ ", legible(groupOf(object).name)));
  const box = editor.box ?? (!editor.isDrawing && state.boxes && chosen?.box);
  const isRoomy = box && Math.min(box[2] - box[0], box[3] - box[1]) * scale > 30;
  const handle = ([name, [x, y]]) =>
    (isRoomy || name === "nw" || name === "se") && el("span.handle", { "data-handle": name, style: `left: ${100 * x}%; top: ${100 * y}%` });
  fill(
    stage.marks,
    large.length <= MAX_LABELS && large.map(label),
    chosen && state.boxes && !editor.box && label(chosen),
    box && el("span.frame", { style: place(box), class: editor.box && "moving" }, !editor.box && Object.entries(HANDLES).map(handle)),
  );
}

new ResizeObserver(() => stage.node.isConnected && lookAt(stage.centre)).observe(stage.node);
