// Naming, merging and dropping. A group is the categories that share a name.

const draftKey = (revision) => `names:${data.draftKey}:${revision}`;
const DRAFT = draftKey(REVISION);
const CHANGED = "The collection has changed since: check that the names still fit.";
const givenText = namesText(parseNames(JSON.stringify(data.names)));
const edits = { undone: [], done: [], savedText: givenText, isKept: true };
let naming, groups, groupById;

function adopt(text) {
  naming = parseNames(text);
  const byName = new Map();
  groupById = new Map();
  for (const id of [...categories.keys()].sort((a, b) => a - b)) {
    const [name, isDropped] = [naming.names.get(id) ?? defaultName(id), naming.drop.has(id)];
    const key = `${isDropped} ${name}`;
    if (!byName.has(key)) {
      const isNamed = !/^(category \d+|uncategorised)$/.test(name);
      byName.set(key, { id, name, isNamed, isDropped, colour: colourOf(id), ids: [], objects: [] });
    }
    byName.get(key).ids.push(id);
    groupById.set(id, byName.get(key));
  }
  for (const object of objects) groupOf(object).objects.push(object);
  groups = [...byName.values()];
}

/** Category ids survive changes to the collection, so unsaved names do too. */
function adoptDraft() {
  const draft = data.revisions.map((each) => kept.read(draftKey(each))).findLast(Boolean);
  edits.savedText = namesText(parseNames(draft?.savedText ?? givenText));
  adopt(draft?.text ?? givenText);
  if (naming.revision !== REVISION) toast(`Your earlier names are back. ${CHANGED}`, { alarm: true });
}

function keepDraft() {
  edits.isKept = kept.write(DRAFT, { text: namesText(naming), savedText: edits.savedText });
  refresh();
}

const groupOf = (object) => groupById.get(object.category);
const sizeOf = (group) => sum(group.ids.map((id) => countOf(categories.get(id))));
const isLeftover = (group) => group.name === defaultName(UNCATEGORISED);
const isUnsaved = () => namesText(naming) !== edits.savedText;

/** Those with an object at this score: largest first, and the uncategorised last. */
function groupsBySize({ dropped = false } = {}) {
  return groups
    .map((group) => ({ group, size: group.isDropped === dropped ? sizeOf(group) : 0 }))
    .filter(({ size }) => size)
    .sort((a, b) => isLeftover(a.group) - isLeftover(b.group) || b.size - a.size)
    .map(({ group }) => group);
}

/** Makes one change that can be undone. */
function edit(change) {
  const before = namesText(naming);
  change();
  if (namesText(naming) === before) return;
  edits.done.push(before);
  edits.undone = [];
  adopt(namesText(naming));
  keepDraft();
}

function travel(from, to) {
  if (!from.length) return;
  to.push(namesText(naming));
  adopt(from.pop());
  keepDraft();
}

const undo = () => travel(edits.done, edits.undone);
const redo = () => travel(edits.undone, edits.done);

function giveName(ids, name) {
  for (const id of ids) {
    if (name === defaultName(id)) naming.names.delete(id);
    else naming.names.set(id, name);
  }
}

/** With no text, a merged group stays merged, under its first category's default name. */
function rename(id, text) {
  try {
    const [group, name] = [groupById.get(id), tidyName(text)];
    edit(() => giveName(group.ids, name || defaultName(group.id)));
    if (groupById.get(id).ids.length > group.ids.length) toast(`Merged with “${name}”.`);
  } catch (error) {
    toast(`Not named: ${error.message}.`, { alarm: true });
  }
}

function merge(group, into) {
  const name = [into, group].find(({ isNamed }) => isNamed)?.name ?? defaultName(Math.min(into.id, group.id));
  edit(() => giveName([...group.ids, ...into.ids], name));
  toast(`Merged into “${name}”.`);
}

function separate(id) {
  const group = groupById.get(id);
  const others = group.ids.filter((other) => other !== id);
  edit(() => {
    naming.names.delete(id);
    if (group.name === defaultName(id)) giveName(others, defaultName(others[0]));
  });
}

function dropOrRestore(group) {
  edit(() => group.ids.forEach((id) => naming.drop[group.isDropped ? "delete" : "add"](id)));
  toast(`${group.isDropped ? "Restored" : "Dropped"} “${group.name}”.`);
}

function saveNames() {
  edits.savedText = namesText(naming);
  const href = URL.createObjectURL(new Blob([edits.savedText], { type: "application/json" }));
  el("a", { href, download: "names.json" }).click();
  keepDraft();
  toast("Look for names.json among your downloads, and give it to findling export --names.");
}

async function loadNames(file) {
  const refuse = (why) => toast(`${file.name} was not loaded: ${why}`, { alarm: true });
  let loaded;
  try {
    if (file.size > data.nameLimits.bytes) throw new Error("it is too large");
    // Unlike file.text(), this refuses bytes that are not UTF-8 instead of replacing them.
    loaded = parseNames(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
  } catch (error) {
    return refuse(`${error.message}. It should be JSON in UTF-8, as this page saves it.`);
  }
  if (loaded.revision && !data.revisions.includes(loaded.revision)) {
    return refuse("it is from another store, or a newer report. To load it anyway, delete its “revision”.");
  }
  edit(() => (naming = loaded));
  edits.savedText = namesText(naming);
  keepDraft();
  const ids = new Set([...loaded.names.keys(), ...loaded.drop]);
  const unknown = [...ids].filter((id) => id !== UNCATEGORISED && !categories.has(id));
  const warnings = [
    loaded.revision && loaded.revision !== REVISION && CHANGED,
    unknown.length && `This store has no category ${unknown.slice(0, 20).join(", ")}.`,
  ].filter(Boolean);
  toast([`Loaded ${file.name}.`, ...warnings].join(" "), { alarm: warnings.length > 0 });
}

adoptDraft();
