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
const objects = records(data.objects); // best first
for (const image of images) image.objects = [];
for (const object of objects) {
  object.image = images[object.imageIndex];
  object.image.objects.push(object);
}
const imageById = new Map(images.map((image) => [String(image.id), image]));
const categories = new Map(data.categories.map((category) => [category.id, category]));
const isSample = images.length < data.imageCount;

const state = {
  level: data.start,
  route: new URLSearchParams(),
  boxes: true,
  masks: true,
  /** Each view's filter, order and length, by a key of its own. */
  choices: new Map(),
};

function link(parts) {
  const given = Object.entries(parts).filter(([, value]) => value !== undefined);
  return `#${new URLSearchParams(given)}`;
}

/** The view that is shown, or that the open image was reached from. */
const here = () => ({ view: viewName(), id: state.route.get("id") ?? undefined });
const linkTo = ({ image, object }) => link({ ...here(), image: image.id, object: object?.id });
const itemOf = (object) => ({ image: object.image, object });
const itemKey = ({ image, object }) => (object ? `object-${object.id}` : `image-${image.id}`);

const choice = (key, otherwise) => state.choices.get(`${link(here())} ${key}`) ?? otherwise;
const choose = (key, value) => state.choices.set(`${link(here())} ${key}`, value);

const reaches = (object) => object.level >= state.level;
const isShown = (object) => reaches(object) && !naming.drop.has(object.category);

/** Of the whole store, not only of the sample. */
function countOf(category) {
  return sum(category.counts.filter((_, at) => category.levels[at] >= state.level));
}

function colourOf(id) {
  // Grey, unless there is no category to give the page any colour.
  if (id === UNCATEGORISED) return categories.size > 1 ? "oklch(0.76 0.02 250)" : "oklch(0.8 0.16 85)";
  return `oklch(${[0.68, 0.76, 0.6][id % 3]} 0.16 ${(250 + id * 137.508) % 360})`;
}

const imageFile = (image) => `pictures/${image.id}.jpg`;
const cutOutFile = (object) => `pictures/${object.id}.webp`;
const sourceOf = ({ key }) => (/^(\/|\w+:\/\/)/.test(key) ? key : `${data.base}/${key}`);

let detailsAsked = false;
/** Outlines and similar objects: undefined until they have loaded, and the page is then redrawn. */
function details() {
  if (!detailsAsked) {
    detailsAsked = true;
    const onerror = () => toast("Keep index.html beside its pictures folder.", { alarm: true });
    document.head.append(el("script", { src: "pictures/details.js", onload: refresh, onerror }));
  }
  return window.findlingDetails;
}
