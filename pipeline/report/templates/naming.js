// Naming, merging and dropping whole categories.

const quoted = (name) => `“${legible(name)}”`;

function setName(id, name) {
  if (name === baseName(id)) naming.names.delete(id);
  else naming.names.set(id, name);
}

/** The objects that were moved into the group go with it. */
function giveName(group, name, isMerge) {
  if (name === group.name) return;
  for (const id of group.ids) {
    if (group.ids.length === 1) naming.former.delete(id);
    if (isMerge && !naming.former.has(id)) naming.former.set(id, group.name);
    setName(id, name);
  }
  if (!group.isDropped) naming.edits = naming.edits.map((edit) => (edit.name === group.name ? { ...edit, name } : edit));
}

/** Returns undefined, and says why, for a name that `export` would refuse. */
function checkedName(text) {
  try {
    return tidyName(text);
  } catch (error) {
    toast(`Not named: ${error.message}.`, { alarm: true });
  }
}

/** With no text, a merged group stays merged, under its first category's default name. */
function rename(id, text) {
  const [group, typed] = [groupById.get(id), checkedName(text)];
  if (!group || typed === undefined || (!typed && !group.ids.length)) return;
  const name = typed || baseName(group.id);
  const isMerge = groupByName.has(`${group.isDropped} ${name}`);
  const said = isMerge ? `Merged ${quoted(group.name)} with` : `Named ${quoted(group.name)}`;
  change(`${said} ${quoted(name)}`, () => giveName(group, name, isMerge));
  follow(group, name);
}

function merge(group, into) {
  const name = [into, group].find(({ isNamed }) => isNamed)?.name ?? (into.id < group.id ? into : group).name;
  change(`Merged into ${quoted(name)}`, () => [group, into].forEach((each) => giveName(each, name, true)));
  follow(group, name);
}

/** A group of corrected objects alone takes its id from its name, so its page moves with that. */
function follow(group, name) {
  if (groupById.has(group.id) || state.route.get("id") !== String(group.id)) return;
  state.route.set("id", groupByName.get(`false ${name}`).id);
  history.replaceState(null, "", `#${state.route}`);
}

/** Each side gets back the name that it had before the merge, where that is known. */
function separate(id) {
  const group = groupById.get(id);
  const others = group.ids.filter((other) => other !== id);
  const earlierName = (each) =>
    [naming.former.get(each), baseName(each), defaultName(each)].find((name) => name && name !== group.name);
  const ownsName =
    group.name === defaultName(id) || (!naming.former.has(id) && others.every((other) => naming.former.has(other)));
  const leaving = ownsName ? others : [id];
  const name = earlierName(leaving[0]);
  change(`Separated ${quoted(name)} from ${quoted(group.name)}`, () => {
    for (const each of leaving) setName(each, name);
    naming.former.delete(leaving[0]);
  });
}

function dropOrRestore(group) {
  const fixed = group.objects.filter(({ isFixed }) => isFixed);
  if (!group.isDropped && fixed.length === sizeOf(group, 0)) return rejectOrRestore(fixed);
  const staying = fixed.length ? `, but for ${counted(fixed.length, "object")} that you corrected` : "";
  change(`${group.isDropped ? "Restored" : "Dropped"} ${quoted(group.name)}${staying}`, () =>
    group.ids.forEach((id) => naming.drop[group.isDropped ? "delete" : "add"](id)),
  );
}
