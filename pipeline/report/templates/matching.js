// Finds the object that each edit corrects, by the rules of pipeline/snapshot/corrections.py.

const [MIN_IOU, MIN_IOU_UNSURE, SAME_IOU] = [0.5, 0.7, 0.9];
const drawnById = new Map();
/** How many edits are for images that this gallery has no picture of. They are saved again. */
let editsElsewhere = 0;

const imageByKey = new Map(images.map((image) => [image.key, image]));
const imageByContent = new Map(images.toSorted((a, b) => b.id - a.id).map((image) => [image.content, image]));
const areaOf = ([x0, y0, x1, y1]) => (x1 - x0) * (y1 - y0);

function iou(a, b) {
  if (!a || a[0] >= b[2] || b[0] >= a[2] || a[1] >= b[3] || b[1] >= a[3]) return 0;
  const shared = (Math.min(a[2], b[2]) - Math.max(a[0], b[0])) * (Math.min(a[3], b[3]) - Math.max(a[1], b[1]));
  return shared / (areaOf(a) + areaOf(b) - shared);
}

function imageOf({ key, content }) {
  const byKey = imageByKey.get(key);
  return byKey?.content === content ? byKey : (imageByContent.get(content) ?? byKey);
}

function applyEdits() {
  for (const object of found) Object.assign(object, { box: object.foundBox, edit: null, isFixed: false, isRejected: false });
  for (const image of images) image.objects = image.found;
  editsElsewhere = 0;
  for (const [image, edits] of Map.groupBy(naming.edits, imageOf)) {
    if (image) applyToImage(image, [...new Map(edits.map((edit) => [subjectOf(edit), edit])).values()]);
    else editsElsewhere = edits.length;
  }
  objects = [...images.flatMap((image) => image.objects.slice(image.found.length)), ...found];
}

function applyToImage(image, edits) {
  const pairs = [];
  for (const edit of edits) {
    const isAdjusted = edit.was && edit.box && String(edit.was) !== String(edit.box);
    for (const object of image.found) {
      const overlap = Math.max(iou(edit.was, object.foundBox), iou(edit.box, object.foundBox));
      if (overlap >= (edit.was && edit.box ? MIN_IOU : MIN_IOU_UNSURE)) pairs.push({ edit, object, overlap });
      if (isAdjusted && overlap >= SAME_IOU) object.isRejected = true; // a double, unless it is paired
    }
  }
  const waiting = new Set(edits);
  for (const { edit, object } of pairs.sort((a, b) => b.overlap - a.overlap)) {
    if (object.edit || !waiting.delete(edit)) continue;
    Object.assign(object, { edit, box: edit.box ?? object.foundBox, isFixed: !!edit.box, isRejected: !edit.box });
  }
  const drawn = [...waiting].filter(({ box }) => box).map((edit, at) => {
    const id = `drawn-${image.id}-${at}`;
    if (!drawnById.has(id)) drawnById.set(id, { id, image, index: -1, level: 100, isFixed: true });
    return Object.assign(drawnById.get(id), { edit, box: edit.box });
  });
  image.objects = [...image.found, ...drawn];
}
