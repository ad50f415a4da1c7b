// What the pointer and the keys do on the stage: pan, choose, select, and draw or adjust a box.

const editor = {
  isDrawing: false,
  /** The name that drawn boxes get. */
  name: undefined,
  /** A box that is being made or changed, and the object that it will belong to, if any. */
  box: undefined,
  object: undefined,
};

const boxBetween = ([xa, ya], [xb, yb]) => [Math.min(xa, xb), Math.min(ya, yb), Math.max(xa, xb), Math.max(ya, yb)];
const inImage = (box) => box.map((edge, at) => Math.round(100 * clamp(edge, 0, imageSize()[at % 2])) / 100);

function shifted(box, by) {
  const allowed = by.map((step, axis) => clamp(step, -box[axis], imageSize()[axis] - box[axis + 2]));
  return box.map((edge, at) => edge + allowed[at % 2]);
}

function showBox(box, object) {
  Object.assign(editor, { box: box && inImage(box), object });
  paintStage();
}

function askDrawnName(then) {
  askName(["Draw boxes for…"], () => stage.chosen && vectorOf(stage.chosen), (name) => {
    editor.name = name;
    refresh();
    then?.();
  });
}

function keepBox() {
  const [{ box, object }, { image }] = [editor, stage];
  showBox(undefined);
  if (!box || Math.min(box[2] - box[0], box[3] - box[1]) < 1) return;
  const add = () => point(addBox(image, box, editor.name));
  if (object) adjust(object, box);
  else if (editor.name) add();
  else askDrawnName(add);
}

function toggleDrawing() {
  editor.isDrawing = !editor.isDrawing;
  showBox(undefined);
  stage.node.focus({ preventScroll: true });
  refresh();
}

/** Returns what a drag from here does as the pointer moves, and when it is let go. */
function gestureFrom(event) {
  const [from, handle, object] = [imagePoint(event), event.target.dataset.handle, stage.chosen];
  const moved = (to) => to.map((at, axis) => at - from[axis]);
  if (handle === "move") return [(to) => showBox(shifted(object.box, moved(to)), object), keepBox];
  if (handle) {
    const pulled = (to) => object.box.map((edge, at) => edge + (HANDLES[handle][at % 2] === at >> 1 ? moved(to)[at % 2] : 0));
    return [(to) => showBox(boxBetween(pulled(to).slice(0, 2), pulled(to).slice(2)), object), keepBox];
  }
  const stretch = (to) => showBox(boxBetween(from, to));
  if (event.shiftKey) return [stretch, selectInBox];
  if (editor.isDrawing && event.button === 0) return [stretch, keepBox];
  return [(to) => lookAt(stage.centre.map((at, axis) => at - moved(to)[axis])), () => {}];
}

function selectInBox() {
  const isInside = ({ box }) => middleOf(box).every((at, axis) => editor.box[axis] <= at && at <= editor.box[axis + 2]);
  if (editor.box) setSelected(stage.shown.filter(isInside));
  showBox(undefined);
}

let drag;
Object.assign(stage.node, {
  onpointerdown(event) {
    if (event.button > 1) return;
    const [move, end] = gestureFrom(event);
    drag = { move, end, x: event.clientX, y: event.clientY, object: objectIn(event.target), hasMoved: false };
    stage.node.setPointerCapture(event.pointerId);
  },
  onpointermove(event) {
    if (!drag || !event.buttons || drag.isCancelled) return;
    drag.hasMoved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 3;
    if (drag.hasMoved) drag.move(imagePoint(event));
  },
  onpointerup: () => drag?.hasMoved && !drag.isCancelled && drag.end(),
  onpointercancel: () => showBox(undefined),
  onclick({ shiftKey, ctrlKey, metaKey }) {
    if (!drag?.object || drag.hasMoved) return;
    if (shiftKey || ctrlKey || metaKey || selection.size) setSelected([drag.object], !selection.has(drag.object));
    else point(drag.object);
  },
  onwheel(event) {
    event.preventDefault();
    zoomStage(2 ** (-event.deltaY / 300), imagePoint(event));
  },
});

function startBoxByKeys(object) {
  const reach = 40 / stageScale();
  showBox(object?.box ?? [-1, 1].flatMap((side) => stage.centre.map((at) => at + side * reach)), object);
  stage.node.focus({ preventScroll: true });
  toast("Arrows move the box, and Shift with arrows resizes it. Enter keeps it, and Esc cancels.");
}

/** Returns whether the stage used the key. */
function keyOnStage({ key, shiftKey, target }) {
  const { box, object } = editor;
  const step = ARROWS[key]?.map((sign) => sign * Math.max(1, Math.round(4 / stageScale())));
  if (box && step && shiftKey) showBox(box.map((edge, at) => (at < 2 ? edge : Math.max(box[at - 2] + 1, edge + step[at - 2]))), object);
  else if (box && step) showBox(shifted(box, step), object);
  else if (box && key === "Enter") keepBox();
  else if (box && key === "Escape") {
    if (drag) drag.isCancelled = true;
    showBox(undefined);
  } else if (editor.isDrawing && key === "Enter" && target === stage.node) startBoxByKeys();
  else if (editor.isDrawing && key === "Escape") toggleDrawing();
  else if (step && shiftKey && !target.matches("[data-grid] > *")) lookAt(stage.centre.map((at, axis) => at + (80 * ARROWS[key][axis]) / stageScale()));
  else return false;
  return true;
}
