// Corrections to single objects. Each replaces the object's earlier edit.

function editOf(object, { box = object.box, name = groupOf(object).name }) {
  const { key, content } = object.image;
  const was = object.edit?.was ?? object.foundBox ?? null;
  // A drawn box that is rejected is simply gone.
  return (was || box) && { key, content, was, box, name };
}

/** `corrected` gives each object's new edit, or nothing to leave it as it was found. */
function correct(said, chosen, corrected) {
  change(said, () => {
    const replaced = new Map(chosen.filter(({ edit }) => edit).map((object) => [object.edit, corrected(object)]));
    const others = naming.edits.map((edit) => (replaced.has(edit) ? replaced.get(edit) : edit));
    naming.edits = [...others, ...chosen.filter(({ edit }) => !edit).map(corrected)].filter(Boolean);
  });
  selection.clear();
  refresh();
}

const some = (chosen) => counted(chosen.length, "object");

function moveTo(chosen, name) {
  correct(`Moved ${some(chosen)} to ${quoted(name)}`, chosen, (object) => editOf(object, { name }));
}

function confirmAsRight(chosen) {
  correct(`Confirmed ${some(chosen)}`, chosen, (object) => editOf(object, {}));
}

function rejectOrRestore(chosen) {
  if (chosen.every(({ isRejected }) => isRejected)) correct(`Restored ${some(chosen)}`, chosen, () => null);
  else correct(`Rejected ${some(chosen)}`, chosen, (object) => editOf(object, { box: null }));
}

function adjust(object, box) {
  correct("Adjusted a box", [object], () => editOf(object, { box }));
}

/** Returns the new object. */
function addBox(image, box, name) {
  const edit = { key: image.key, content: image.content, was: null, box, name };
  change(`Drew a box for ${quoted(name)}`, () => naming.edits.push(edit));
  return image.objects.find((object) => object.isFixed && String(object.box) === String(box));
}
