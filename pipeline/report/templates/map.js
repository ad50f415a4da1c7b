// The map: objects that look alike lie close. Its canvas is kept when the view is redrawn.

const THUMBNAIL = found.filter(({ level }) => level >= data.start).length < 300 ? 64 : 46;
const LABEL_HEIGHT = 19;
const MOST_ZOOM = 64;
const MOST_LABELS = 30;

const map = {
  zoom: 1,
  centre: [0.5, 0.5],
  pictures: true,
  shown: [],
  /** The objects that are drawn as pictures. */
  pictured: [],
  selected: undefined,
  highlighted: undefined,
  thumbnails: new Map(),
  canvas: el("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Map of the objects. Arrows move between them, and Enter opens one.",
    "data-focus": "map",
  }),
  preview: el("div.preview", { "aria-live": "polite" }),
};

const mapSize = () => [map.canvas.clientWidth, map.canvas.clientHeight];
const mapScale = () => mapSize().map((length) => (length - 2.2 * THUMBNAIL) * map.zoom);
const pointerAt = (event) => [event.offsetX, event.offsetY];

/** Stretches places over the map. Raising the slider moves nothing; lowering it may make room. */
function fitSpots() {
  const fitted = found.filter(({ level, isFixed }) => isFixed || level >= Math.min(state.level, data.start));
  const extents = [0, 1].map((axis) => {
    const along = fitted.map(({ place }) => place[axis]).sort((a, b) => a - b);
    return [along[0], along.at(-1) - along[0]];
  });
  for (const object of fitted) {
    object.spot = extents.map(([from, length], axis) => (length ? (object.place[axis] - from) / length : 0.5));
  }
}

/** Returns a function that gives an object's place on the canvas. */
function projection() {
  const [size, scale] = [mapSize(), mapScale()];
  return ({ spot }) => spot.map((at, axis) => size[axis] / 2 + (at - map.centre[axis]) * scale[axis]);
}

function panBy(pixels) {
  const [scale, margin] = [mapScale(), 0.5 / map.zoom];
  map.centre = map.centre.map((at, axis) => clamp(at - pixels[axis] / scale[axis], margin, 1 - margin));
  repaint();
}

function zoomBy(factor, about = map.selected && projection()(map.selected)) {
  const before = map.zoom;
  map.zoom = clamp(before * factor, 1, MOST_ZOOM);
  const offsets = mapSize().map((length, axis) => (about?.[axis] ?? length / 2) - length / 2);
  panBy(offsets.map((offset) => offset * (1 - map.zoom / before)));
}

function objectAt([x, y]) {
  const project = projection();
  const within = (reach) => (object) => {
    const [ownX, ownY] = project(object);
    const distance = Math.max(Math.abs(ownX - x), Math.abs(ownY - y));
    return distance <= reach ? distance : Infinity;
  };
  return minBy(map.pictured, within(THUMBNAIL / 2)) ?? minBy(map.shown, within(10));
}

function select(object) {
  if (object === map.selected) return;
  map.selected = object;
  map.canvas.style.cursor = object ? "pointer" : "";
  fill(
    map.preview,
    object && [
      cutOut(object, "map"),
      el("span", {}, dot(groupOf(object)), nameText(groupOf(object)), ` · ${scoreText(object)}`),
      pathText(object.image.key),
    ],
  );
  repaint();
}

/** Selects the nearest object in a direction, and brings it into view. */
function stepOnMap([right, down]) {
  const [project, size] = [projection(), mapSize()];
  const [x, y] = map.selected ? project(map.selected) : size.map((length) => length / 2);
  const next = minBy(map.shown, (object) => {
    const [ownX, ownY] = project(object);
    const ahead = (ownX - x) * right + (ownY - y) * down;
    const aside = Math.abs((ownX - x) * down - (ownY - y) * right);
    if (!map.selected) return Math.hypot(ahead, aside);
    return ahead > 0 ? Math.abs(ahead - THUMBNAIL / 2) + 2 * aside : Infinity;
  });
  if (!next) return;
  select(next);
  panBy(project(next).map((at, axis) => clamp(at, THUMBNAIL, size[axis] - THUMBNAIL) - at));
}

/** Returns a picture, and the object's region of it: left, top, width, height. */
function thumbnail(object) {
  const src = hasOwnCutOut(object) ? cutOutFile(object) : imageFile(object.image);
  if (!map.thumbnails.has(src)) map.thumbnails.set(src, el("img", { src, onload: repaint }));
  const source = map.thumbnails.get(src);
  if (hasOwnCutOut(object)) return [source, [0, 0, source.naturalWidth, source.naturalHeight]];
  return [source, regionOf(object).map((length) => (length * source.naturalWidth) / object.image.width)];
}

/** The best objects that do not overlap. Panning does not change the choice. */
function spacedOut(candidates) {
  const [scale, cells, gap] = [mapScale(), new Map(), THUMBNAIL + 2];
  return candidates.filter(({ spot }) => {
    const [x, y] = spot.map((at, axis) => (at * scale[axis]) / gap);
    const cell = (right, down) => (Math.floor(x) + right) * 1e5 + Math.floor(y) + down;
    const isNear = (other) => other && Math.abs(other[0] - x) < 1 && Math.abs(other[1] - y) < 1;
    const steps = [-1, 0, 1];
    if (steps.some((right) => steps.some((down) => isNear(cells.get(cell(right, down)))))) return false;
    return cells.set(cell(0, 0), [x, y]);
  });
}

let isPaintDue = false;
function repaint() {
  if (isPaintDue) return;
  isPaintDue = true;
  requestAnimationFrame(() => {
    isPaintDue = false;
    if (map.canvas.isConnected) paintMap();
  });
}

function paintMap() {
  const [[width, height], project] = [mapSize(), projection()];
  Object.assign(map.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = map.canvas.getContext("2d");
  const { color: ink, backgroundColor: paper, fontFamily } = getComputedStyle(map.canvas);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.imageSmoothingQuality = "high";
  const isLit = (object) => !map.highlighted || groupOf(object) === map.highlighted;
  const isInView = (object) => {
    const [x, y] = project(object);
    return x > -THUMBNAIL && y > -THUMBNAIL && x < width + THUMBNAIL && y < height + THUMBNAIL;
  };
  const radius = clamp(110 * Math.sqrt(map.zoom / map.shown.length), 2, 6);
  for (const object of map.shown.filter(isInView)) {
    pen.globalAlpha = isLit(object) ? 0.85 : 0.12;
    pen.fillStyle = groupOf(object).colour;
    pen.beginPath();
    pen.arc(...project(object), radius, 0, 2 * Math.PI);
    pen.fill();
  }
  pen.globalAlpha = 1;
  pen.font = `600 12px ${fontFamily}`;
  const labels = placeLabels(pen, project);
  const isClear = ([x, y]) => !labels.some((label) => overlaps(label, x, y, THUMBNAIL / 2, THUMBNAIL / 2));
  const drawable = (map.pictures ? map.shown : []).filter(
    (object) => isLit(object) && !object.image.problem && isClear(project(object)),
  );
  map.pictured = spacedOut(drawable).filter(isInView);
  for (const object of map.pictured) paintThumbnail(pen, object, project(object), paper);
  for (const label of labels) paintLabel(pen, label, ink, paper);
  if (map.selected) {
    const [[x, y], isPictured] = [project(map.selected), map.pictures && !map.selected.image.problem];
    map.preview.classList.toggle("right", x < width / 2); // away from what it shows
    const reach = isPictured ? THUMBNAIL / 2 + 2 : 9;
    if (isPictured) paintThumbnail(pen, map.selected, [x, y], paper);
    Object.assign(pen, { strokeStyle: ink, lineWidth: 2.5 });
    pen.beginPath();
    pen.roundRect(x - reach, y - reach, 2 * reach, 2 * reach, 9);
    pen.stroke();
  }
}

function paintThumbnail(pen, object, [x, y], paper) {
  const [source, region] = thumbnail(object);
  if (!source.naturalWidth) return;
  const scale = (THUMBNAIL - 2) / Math.max(...region.slice(2));
  const [width, height] = region.slice(2).map((length) => length * scale);
  const frame = [x - width / 2, y - height / 2, width, height];
  Object.assign(pen, { fillStyle: paper, strokeStyle: groupOf(object).colour, lineWidth: 1.5 });
  pen.beginPath();
  pen.roundRect(...frame, 5);
  pen.fill();
  pen.save();
  pen.clip();
  pen.drawImage(source, ...region, ...frame);
  pen.restore();
  pen.stroke();
}

const overlaps = (label, x, y, halfWidth, halfHeight) =>
  Math.abs(label.x - x) < label.half + halfWidth && Math.abs(label.y - y) < LABEL_HEIGHT / 2 + halfHeight;

/** Each name goes just above its group, unless a larger group's is already there. */
function placeLabels(pen, project) {
  const placed = [];
  for (const { group, middle } of map.labels) {
    if (map.highlighted && group !== map.highlighted) continue;
    const text = legible(group.name).replace(/^(.{24}).{2,}$/u, "$1…");
    const [[x, below], half] = [project(middle), pen.measureText(text).width / 2 + 7];
    const y = below - (THUMBNAIL + LABEL_HEIGHT) / 2 - 1;
    if (!placed.some((other) => overlaps(other, x, y, half, LABEL_HEIGHT / 2))) placed.push({ text, x, y, half });
  }
  return placed;
}

function paintLabel(pen, { text, x, y, half }, ink, paper) {
  Object.assign(pen, { fillStyle: ink, textAlign: "center", textBaseline: "middle" });
  pen.beginPath();
  pen.roundRect(x - half, y - LABEL_HEIGHT / 2, 2 * half, LABEL_HEIGHT, LABEL_HEIGHT / 2);
  pen.fill();
  pen.fillStyle = paper;
  pen.fillText(text, x, y + 0.5);
}

/** The group's medoid. A mean could fall between the two parts of a split group. */
function medoidOf(group) {
  const members = group.objects.filter((object) => object.place && reaches(object)).slice(0, 100);
  const apart = (a, b) => Math.sqrt(Math.hypot(a.place[0] - b.place[0], a.place[1] - b.place[1]));
  return minBy(members, (object) => sum(members.map((other) => apart(object, other))));
}

let dragged = 0;
Object.assign(map.canvas, {
  onpointerdown(event) {
    dragged = 0;
    map.canvas.setPointerCapture(event.pointerId);
  },
  onpointermove(event) {
    if (!event.buttons) return select(objectAt(pointerAt(event)));
    dragged += Math.hypot(event.movementX, event.movementY);
    panBy([event.movementX, event.movementY]);
  },
  onpointerleave: () => select(undefined),
  onclick(event) {
    const object = dragged < 5 && objectAt(pointerAt(event));
    if (object) go(linkTo(itemOf(object)));
  },
  onwheel(event) {
    event.preventDefault();
    zoomBy(2 ** (-event.deltaY / 300), pointerAt(event));
  },
  onkeydown(event) {
    if (event.key === "Enter" && map.selected) go(linkTo(itemOf(map.selected)));
  },
});
new ResizeObserver(repaint).observe(map.canvas);

function legendEntry(group) {
  const light = (lit) => () => {
    map.highlighted = lit;
    repaint();
  };
  const [on, off] = [light(group), light(undefined)];
  const events = { onpointerenter: on, onfocus: on, onpointerleave: off, onblur: off };
  return el(
    "a",
    { href: groupLink(group), "data-focus": `legend-${group.id}`, ...events },
    dot(group),
    nameText(group),
    el("small", {}, number(sizeOf(group))),
  );
}

const mapView = {
  title: "Map",
  items: () => found.filter(isShown).map(itemOf),
  draw() {
    const sized = groupsBySize();
    map.shown = found.filter(isShown);
    map.highlighted = undefined;
    fitSpots();
    map.labels = sized
      .filter((group) => !isLeftover(group))
      .slice(0, MOST_LABELS)
      .map((group) => ({ group, middle: medoidOf(group) }))
      .filter(({ middle }) => middle);
    if (!map.shown.includes(map.selected)) select(undefined);
    repaint();
    const zoom = (label, key, name, factor) =>
      button(label, name, () => zoomBy(factor), { "aria-label": name, "data-key": key, "data-repeats": "" });
    const tools = [
      toggle("Pictures", map, "pictures"),
      zoom("−", "-", "Zoom out", 1 / 1.6),
      zoom("+", "+", "Zoom in", 1.6),
      zoom("Fit", "0", "Fit the whole map", 0),
    ];
    const lead = `${counted(map.shown.length, "object")}; those that look alike lie close. Drag, and scroll to zoom.`;
    const legend = grid("legend", sized.slice(0, 200).map(legendEntry));
    return [
      header("Map", lead, tools),
      sampleNotice(),
      sized.length ? el("div.map", {}, el("div.chart", {}, map.canvas, map.preview), legend) : noObjects(),
    ];
  },
};
