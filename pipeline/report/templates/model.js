// What the report holds, and what the reader has chosen. A level is a score in hundredths.

const data = JSON.parse($("#data").textContent);
const UNCATEGORISED = -1;

function records(columns) {
  const names = Object.keys(columns);
  return columns.id.map((_, index) => ({
    index,
    ...Object.fromEntries(names.map((name) => [name, columns[name][index]])),
  }));
}

const images = records(data.images);
const found = records(data.objects); // best first
/** The drawn boxes, and then what was found. matching.js keeps this and each image's up to date. */
let objects = found;
for (const image of images) image.found = [];
for (const object of found) {
  Object.assign(object, { image: images[object.imageIndex], foundBox: object.box });
  object.image.found.push(object);
}
const foundById = new Map(found.map((object) => [String(object.id), object]));
const objectById = (id) => foundById.get(String(id)) ?? objects.find((object) => object.id === id);
const imageById = new Map(images.map((image) => [String(image.id), image]));
const categories = new Map(data.categories.map((category) => [category.id, category]));
const isSample = images.length < data.imageCount;

// For a reload, not for the next visit.
const SESSION = `view:${data.draftKey}:${data.start}`;
const session = kept.read(SESSION, "sessionStorage");
const keepSession = () => kept.write(SESSION, { level: state.level, choices: [...state.choices] }, "sessionStorage");

const state = {
  level: session?.level ?? data.start,
  route: new URLSearchParams(),
  boxes: true,
  masks: true,
  leftOut: false,
  /** Each view's filter, order and length, by a key of its own. */
  choices: new Map(session?.choices),
  visit: new Map(),
};

/** Remembers a result until the reader goes to another view, so that lists stay still under them. */
function whileOpen(key, compute) {
  if (!state.visit.has(key)) state.visit.set(key, compute());
  return state.visit.get(key);
}

function link(parts) {
  const given = Object.entries(parts).filter(([, value]) => value !== undefined);
  return `#${new URLSearchParams(given)}`;
}

/** The view that is shown, or that the open image was reached from. */
const here = () => ({ view: viewName(), id: state.route.get("id") ?? undefined });
/** `at` is the place in the list, where that is another item than the one shown. */
const linkTo = ({ image, object }, at) => link({ ...here(), image: image.id, object: object?.id, at });
const itemOf = (object) => ({ image: object.image, object });
const itemKey = ({ image, object }) => (object ? `object-${object.id}` : `image-${image.id}`);

const choice = (key, otherwise) => state.choices.get(`${link(here())} ${key}`) ?? otherwise;
function choose(key, value) {
  state.choices.set(`${link(here())} ${key}`, value);
  keepSession();
}

const reaches = (object) => object.isFixed || object.level >= state.level;
const isShown = (object) => reaches(object) && !object.isRejected && !groupOf(object).isDropped;
const scoreText = (object) => (object.isRejected ? "rejected" : object.isFixed ? "yours" : hundredths(object.level));

function colourOf(id) {
  // Grey, unless there is no category to give the page any colour.
  if (id === UNCATEGORISED) return categories.size > 1 ? "oklch(0.76 0.02 250)" : "oklch(0.8 0.16 85)";
  return `oklch(${[0.68, 0.76, 0.6][id % 3]} 0.16 ${(250 + id * 137.508) % 360})`;
}

const imageFile = (image) => `pictures/${image.id}.jpg`;
const sharpFile = (image) => (image.hasZoomed ? `pictures/zoomed-${image.id}.jpg` : imageFile(image));
const cutOutFile = (object) => `pictures/${object.id}.webp`;
const sourceOf = ({ key }) => (/^(\/|\w+:\/\/)/.test(key) ? key : `${data.base}/${key}`);

let detailsAsked = false;
/** Outlines and embeddings: undefined until they have loaded, and the page is then redrawn. */
function details() {
  if (!detailsAsked) {
    detailsAsked = true;
    const onerror = () => toast("Keep index.html beside its pictures folder.", { alarm: true });
    const onload = () => {
      refresh();
      $("#picker[open] input")?.oninput();
    };
    document.head.append(el("script", { src: "pictures/details.js", onload, onerror }));
  }
  return window.findlingDetails;
}
