// Splits a category into suggested groups of objects that look alike.

const MAX_PARTS = 12;
const PART_COST = 0.03; // what another part must add to the silhouette, since each needs a name
const PART_COUNTS = Object.fromEntries([
  ["As many as suggested", 0],
  ...Array.from({ length: MAX_PARTS - 1 }, (_, at) => [`${at + 2} groups`, at + 2]),
]);

/** They stay as they are while the page is open, whatever is moved out of them. */
function suggestedParts() {
  const tried = whileOpen(`split ${state.level}`, () => {
    const members = routedGroup().objects.filter((object) => reaches(object) && vectorOf(object));
    return members.length ? clusterings(members, MAX_PARTS) : [];
  });
  const count = picked("Groups", PART_COUNTS);
  return whileOpen(`split ${state.level} ${count}`, () => {
    const best = count ? (tried[count - 1] ?? tried.at(-1)) : minBy(tried, (each) => PART_COST * tried.indexOf(each) - each.silhouette);
    const typicalFirst = (part, centre = centroid(part)) => highestFirst(part, (object) => cosine(vectorOf(object), centre));
    return highestFirst(best?.parts() ?? [], (part) => part.length).map((part) => typicalFirst(part));
  });
}

function partSection(part, at) {
  // Objects that were corrected one by one are not overruled by naming their part.
  const named = whileOpen("named", () => new WeakMap());
  const free = () => part.filter((object) => !object.isRejected && [routedGroup().name, named.get(part)].includes(groupOf(object).name));
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    const [name, next] = [checkedName(event.target.value), byFocus(`part-${at + 1}`)];
    if (name && free().length) moveTo(free(), name);
    if (name) named.set(part, name);
    event.target.defaultValue = event.target.value;
    next?.focus();
  };
  const box = el("input.name-box", {
    value: part.some((object) => groupOf(object).name === named.get(part)) && named.get(part),
    placeholder: `Name group ${at + 1}, then press Enter`,
    "aria-label": `Name of group ${at + 1}`,
    "data-focus": `part-${at}`,
    autocomplete: "off",
    onkeydown,
  });
  const isRejected = part.every((object) => object.isRejected);
  const tools = [
    el("span.quiet", {}, some(part)),
    button("Select", `select-${at}`, () => setSelected(part)),
    button(isRejected ? "Restore" : "Reject", `reject-${at}`, () => rejectOrRestore(isRejected ? part : free())),
  ];
  const tile = (object) => objectTile(object, groupOf(object) !== routedGroup() && nameText(groupOf(object)));
  return el(
    "section.part",
    {},
    el("div.row", {}, box, el("span.tools", {}, tools)),
    paged(grid("tiles.small"), part, tile, 30, `part-${at}`, { byItself: false }),
  );
}

const splitPage = {
  parent: "categories",
  get title() {
    return `Split ${legible(routedGroup().name)}`;
  },
  items: () => (details() ? suggestedParts().flat().map(itemOf) : []),
  draw() {
    const [group, parts] = [routedGroup(), details() ? suggestedParts() : []];
    const lead = "Objects that look alike, the most typical first. Naming a group moves all of it; the others stay.";
    return [
      topBar(legible(group.name), groupLink(group)),
      header(["Split\u00a0", nameText(group)], lead, menu("Groups", PART_COUNTS)),
      sampleNotice(),
      parts.map(partSection),
      details() && !parts.length && nothing("No object to split at this score"),
    ];
  },
};
