// The overview of categories, each category's own page, and the controls that name them.

const EXAMPLES = 8;

/** The group's best objects, taken from each image in turn. */
function examplesOf(group, count) {
  const [firsts, repeats, seen] = [[], [], new Set()];
  for (const object of group.objects) {
    if (!reaches(object) || firsts.length === count) break;
    (seen.has(object.image) || object.image.problem ? repeats : firsts).push(object);
    seen.add(object.image);
  }
  return [...firsts, ...repeats].slice(0, count);
}

function nameBox(group) {
  const saved = group.isNamed ? group.name : "";
  const commit = ({ target }) => {
    // A box that is being replaced loses the focus too, but its text goes on in the new one.
    if (isDrawing || target.value === target.defaultValue) return;
    target.defaultValue = target.value;
    rename(group.id, target.value);
    refresh();
  };
  const onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    const card = event.target.closest("[data-category]");
    const next = event.key === "Enter" && card.matches(".card") && card.nextElementSibling;
    if (event.key === "Escape") event.target.value = saved;
    if (next) startNaming(next);
    else card.focus();
  };
  return el("input.name-box", {
    value: saved,
    placeholder: group.isNamed ? defaultName(group.id) : group.name,
    "aria-label": `Name of ${defaultName(group.id)}`,
    "data-focus": `name-${group.id}`,
    maxlength: data.nameLimits.characters,
    autocomplete: "off",
    spellcheck: "false",
    dir: "auto",
    onblur: commit,
    onkeydown,
  });
}

function startNaming(card) {
  const box = $(".name-box", card);
  box.focus();
  box.select();
  card.scrollIntoView({ block: "nearest" });
}

function actions(group) {
  const current = () => groupById.get(group.id); // it may have been named a moment ago
  const act = (label, key, action) => {
    const attributes = { "data-key": key, "aria-label": `${label} ${legible(group.name)}` };
    return button(label, `${label}-${group.id}`, () => action(current()), attributes);
  };
  const canMerge = !group.isDropped && groups.length > 1;
  return el(
    "span.actions",
    {},
    canMerge && act("Merge", "m", askMerge),
    act(group.isDropped ? "Restore" : "Drop", "d", dropOrRestore),
  );
}

function mergedParts(group) {
  const part = (id) =>
    button(`${defaultName(id)} ×`, `separate-${id}`, () => separate(id), {
      "aria-label": `Separate ${defaultName(id)}`,
      title: "Separate it again",
    });
  return group.ids.length > 1 && el("p.parts", {}, "Merges", group.ids.map(part));
}

function askMerge(group) {
  const dialog = $("#merge");
  const alike = group.ids.flatMap((id) => categories.get(id).alike).map((id) => groupById.get(id));
  const sized = groupsBySize();
  const others = [...new Set([...alike.filter((other) => sized.includes(other)), ...sized])];
  const option = (other) =>
    el(
      "button",
      { onclick: () => (dialog.close(), merge(group, other)) },
      el("span", {}, dot(other), nameText(other), el("small", {}, counted(sizeOf(other), "object"))),
      examplesOf(other, 4).map((object) => cutOut(object, "merge")),
    );
  const [box, list] = [$("input", dialog), $(".choices", dialog)];
  box.oninput = () => {
    const found = others.filter((other) => other !== group && matches(other.name, box.value));
    enterable(fill(list, found.slice(0, 50).map(option)));
  };
  box.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    list.firstElementChild?.[event.key === "Enter" ? "click" : "focus"]();
  };
  fill($("h2", dialog), "Merge ", nameText(group), " with…");
  box.value = "";
  box.oninput();
  dialog.showModal();
}

function categoryCard(group, largest) {
  const [size, examples] = [sizeOf(group), examplesOf(group, EXAMPLES)];
  const attributes = {
    "data-category": group.id,
    "data-focus": `card-${group.id}`,
    "aria-label": legible(group.name),
    tabindex: -1,
    style: `--colour: ${group.colour}; --share: ${(100 * size) / largest}%`,
  };
  const open = { href: groupLink(group), "data-focus": `open-${group.id}` };
  return el(
    group.isDropped ? "article.card.dropped" : "article.card",
    attributes,
    el("div.row", {}, dot(group), nameBox(group)),
    el("div.bar"),
    examples.length
      ? grid("examples", examples.map((object) => objectTile(object)))
      : el("p.quiet.examples", {}, "None is among the pictures."),
    mergedParts(group),
    el("div.row", {}, el("a.open", open, counted(size, "object")), actions(group)),
  );
}

/** Every category's share of the objects, on one line. The cards repeat it for the keyboard. */
function spectrum(sized) {
  const part = (group) =>
    el("a", {
      href: groupLink(group),
      tabindex: -1,
      title: `${legible(group.name)}: ${counted(sizeOf(group), "object")}`,
      style: `flex-grow: ${sizeOf(group)}; --colour: ${group.colour}`,
    });
  const rest = sum(sized.slice(60).map(sizeOf));
  const tail = rest && el("span", { style: `flex-grow: ${rest}`, title: "The rest" });
  return el("div.spectrum", { "aria-hidden": "true" }, sized.slice(0, 60).map(part), tail);
}

function exportHint() {
  const options = `--format yolo --names names.json --min-score ${hundredths(state.level)}`;
  return el(
    "p.hint",
    {},
    "To label the whole collection, save the names and run",
    el("code", {}, legible(`findling export ${data.storeInShell} dataset ${options}`)),
  );
}

const filteredGroups = (options) =>
  groupsBySize(options).filter((group) => matches(group.name, choice("filter", "")));

const overview = {
  title: "Categories",
  count: () => groupsBySize().filter((group) => !isLeftover(group)).length,
  items: () => filteredGroups().flatMap((group) => examplesOf(group, EXAMPLES).map(itemOf)),
  draw() {
    const [sized, dropped] = [groupsBySize(), filteredGroups({ dropped: true })];
    const largest = Math.max(...[...sized, ...dropped].map(sizeOf));
    const cards = (list, key) =>
      paged(el("div.cards"), list, (group) => categoryCard(group, largest), 24, key);
    const total = counted(sum(sized.map(sizeOf)), "object");
    const lead = [pathText(data.source), ` · method ${data.method}`];
    const { count: failed } = data.files.failed;
    const advice = this.count()
      ? "Objects that look alike, largest group first. Type a name for each; the same name merges."
      : "No category formed: that takes several objects that look alike.";
    return [
      header(`${total} in ${counted(data.imageCount, "image")}`, lead, filterBox("Filter by name")),
      sampleNotice(),
      failed &&
        notice(`${counted(failed, "file")} could not be read. `, el("a", { href: "#view=files" }, "See why")),
      sized.length ? [spectrum(sized), el("p.lead", {}, advice), cards(filteredGroups())] : noObjects(),
      sized.length && !filteredGroups().length && nothing("No category has that name"),
      dropped.length && [el("h2", {}, "Dropped, and left out of exports"), cards(dropped, "dropped")],
      sized.length && exportHint(),
    ];
  },
};

const OBJECT_ORDERS = {
  "Highest score first": (a, b) => a.index - b.index,
  "Lowest score first": (a, b) => b.index - a.index,
  "Most typical first": (a, b) => b.typicality - a.typicality,
  "Least typical first": (a, b) => a.typicality - b.typicality,
};

const routedGroup = () => groupById.get(Number(state.route.get("id") ?? NaN));

const categoryPage = {
  parent: "categories",
  get title() {
    return legible(routedGroup().name);
  },
  items: () => routedGroup().objects.filter(reaches).sort(picked("Order", OBJECT_ORDERS)).map(itemOf),
  draw() {
    const [group, items, sized] = [routedGroup(), this.items(), groupsBySize()];
    const at = sized.indexOf(group);
    const step = (label, other) =>
      other && el("a.button", { href: groupLink(other), "data-focus": label }, label);
    const size = sizeOf(group);
    const lead = [
      counted(size, "object"),
      items.length < size && `, of which ${number(items.length)} are shown`,
      group.isDropped && " · dropped, and left out of exports",
    ];
    const tile = ({ object }) => objectTile(object, hundredths(object.level));
    const tools = [actions(group), menu("Order", OBJECT_ORDERS)];
    return el(
      "div",
      { "data-category": group.id, "data-focus": "page", tabindex: -1 },
      topBar("Categories", link({ view: "categories" }), step("Previous", sized[at - 1]), step("Next", sized[at + 1])),
      header([dot(group), nameBox(group)], lead, tools),
      mergedParts(group),
      items.length < size && sampleNotice(),
      size
        ? paged(grid("tiles"), items, tile, 120)
        : nothing(`None scores at least ${hundredths(state.level)}`, "Lower the slider."),
    );
  },
};

function topBar(label, href, ...tools) {
  const back = el("a.back", { href, "data-focus": "back" }, "← ", el("bdi", {}, label));
  return el("div.top-bar", {}, back, el("div.tools", {}, tools));
}
