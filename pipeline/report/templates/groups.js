// What the names file makes of the store. A group is the categories and objects that share a name.

/** `naming` is the file's content, and `former` each merged category's name before its merge. */
let naming, groups, groupById, groupByName;

const baseName = (id) => data.taughtNames[id] ?? defaultName(id);
const nameOf = (id) => naming.names.get(id) ?? baseName(id);
const groupOf = (object) => object.group;
const sizeOf = (group, level = state.level) => sum(group.counts.slice(level));
const isLeftover = (group) => group.name === defaultName(UNCATEGORISED);

/** For a name that only corrected objects have. It is beyond every category's id. */
const idOfName = (name) => 1e9 + [...name].reduce((hash, each) => (hash * 131 + each.codePointAt(0)) % 999999937, 0);

function groupFor(name, id, isDropped = false) {
  const key = `${isDropped} ${name}`;
  if (!groupByName.has(key)) {
    const isNamed = !/^(category \d+|uncategorised)$/.test(name);
    const members = { ids: [], objects: [], counts: new Int32Array(101) }; // counts by level
    groupByName.set(key, { id, name, isNamed, isDropped, colour: colourOf(id), ...members });
  }
  return groupByName.get(key);
}

function regroup() {
  [groupByName, groupById] = [new Map(), new Map()];
  for (const { id, levels, counts } of data.categories.toSorted((a, b) => a.id - b.id)) {
    const group = groupFor(nameOf(id), id, naming.drop.has(id));
    group.ids.push(id);
    levels.forEach((level, at) => (group.counts[level] += counts[at]));
    groupById.set(id, group);
  }
  applyEdits();
  for (const object of objects) {
    object.group = groupById.get(object.category);
    if (object.group && (object.isFixed || object.isRejected)) object.group.counts[object.level]--;
    if (object.isFixed) {
      object.group = groupFor(object.edit.name, idOfName(object.edit.name));
      object.group.counts[100]++;
      groupById.set(object.group.id, object.group);
    }
    if (!object.isRejected) object.group.objects.push(object);
  }
  groups = [...groupByName.values()];
}

/** Those with an object at this score: largest first, and the uncategorised last. */
function groupsBySize({ dropped = false, level = state.level } = {}) {
  return groups
    .map((group) => ({ group, size: group.isDropped === dropped ? sizeOf(group, level) : 0 }))
    .filter(({ size }) => size)
    .sort((a, b) => isLeftover(a.group) - isLeftover(b.group) || b.size - a.size)
    .map(({ group }) => group);
}

/** Raising the slider hides categories, but they still need names. */
const groupsToName = () =>
  groupsBySize({ level: Math.min(state.level, data.start) }).filter((group) => !isLeftover(group));
