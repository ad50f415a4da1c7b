// The overview of categories, each category's own page, and the controls that name them.

const EXAMPLES = 8;

/** The group's best objects, taken from each image in turn. */
function examplesOf(group, count) {
  const [firsts, repeats, seen] = [[], [], new Set()];
  for (const object of group.objects.filter(reaches)) {
    if (firsts.length === count) break;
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
    if (event.key === "Enter") return nameNext(card);
    event.target.value = saved;
    card.focus();
  };
  return el("input.name-box", {
    value: saved,
    placeholder: group.isNamed && group.ids.length ? baseName(group.id) : group.name,
    "aria-label": `Name of ${group.ids.length ? defaultName(group.id) : legible(group.name)}`,
    "data-focus": `name-${group.id}`,
    maxlength: data.nameLimits.characters,
    autocomplete: "off",
    spellcheck: "false",
    dir: "auto",
    onblur: commit,
    onkeydown,
  });
}

/** The focus stays in a name box: anywhere else, the next name's letters would run as shortcuts. */
function nameNext(card) {
  const box = $(".name-box", card);
  box.blur(); // which keeps the name
  const href = !card.matches(".card") && neighbour(1);
  if (href) go(href);
  const next = href ? $("main > [data-category]") : card.matches(".card") && card.nextElementSibling;
  if (next) return startNaming(next);
  box.focus();
  if (!$("#toast .alarm")) toast("That was the last category. Esc leaves its box.");
}

function startNaming(card) {
  const box = $(".name-box", card);
  box.focus();
  box.select();
  card.scrollIntoView({ block: "nearest" });
}

function actions(group) {
  const current = () => groupById.get(group.id) ?? routedGroup(); // it may have been named a moment ago
  const act = (label, key, action) => {
    const attributes = { "data-key": key, "aria-label": `${label} ${legible(group.name)}` };
    return button(label, `${label}-${group.id}`, () => current() && action(current()), attributes);
  };
  const canMerge = !group.isDropped && groups.length > 1;
  return el(
    "span.actions",
    {},
    canMerge && act("Merge", "m", askMerge),
    act("Split", "p", ({ id }) => go(link({ view: "split", id }))),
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
  const rest = sum(sized.slice(60).map((group) => sizeOf(group)));
  const tail = rest && el("span", { style: `flex-grow: ${rest}`, title: "The rest" });
  return el("div.spectrum", { "aria-hidden": "true" }, sized.slice(0, 60).map(part), tail);
}

/** What the cards do not show. */
function leftOutNotice() {
  const hidden = groupsToName().filter((group) => !sizeOf(group));
  const unnamed = hidden.filter(({ isNamed }) => !isNamed).length;
  return hidden.length && notice(`The slider hides ${counted(hidden.length, "category", "categories")}, of which ${number(unnamed)} still need a name.`);
}

const filteredGroups = (options) =>
  groupsBySize(options).filter((group) => matches(group.name, choice("filter", "")));

const overview = {
  title: "Categories",
  count: () => groupsBySize().filter((group) => !isLeftover(group)).length,
  items: () => filteredGroups().flatMap((group) => examplesOf(group, EXAMPLES).map(itemOf)),
  draw() {
    const [sized, dropped] = [groupsBySize(), filteredGroups({ dropped: true })];
    const largest = Math.max(...[...sized, ...dropped].map((group) => sizeOf(group)));
    const cards = (list, key) =>
      paged(el("div.cards"), list, (group) => categoryCard(group, largest), 24, key);
    const total = counted(sum(sized.map((group) => sizeOf(group))), "object");
    const lead = [pathText(data.source), ` · method ${data.method}`];
    const { count: failed } = data.files.failed;
    const advice = this.count()
      ? "Objects that look alike, largest group first. Type a name for each; the same name merges."
      : "No category formed: that takes several objects that look alike.";
    return [
      header(`${total} in ${counted(data.imageCount, "image")}`, lead, filterBox("Filter by name")),
      sampleNotice(),
      leftOutNotice(),
      failed &&
        notice(`${counted(failed, "file")} could not be read. `, el("a", { href: "#view=files" }, "See why")),
      sized.length ? [spectrum(sized), el("p.lead", {}, advice), cards(filteredGroups())] : noObjects(),
      sized.length && !filteredGroups().length && nothing("No category has that name"),
      dropped.length && [el("h2", {}, "Dropped, and left out of exports"), cards(dropped, "dropped")],
      sized.length && el("p.hint", {}, el("strong", {}, "When you have saved names.json"), nextCommands()),
    ];
  },
};

const OBJECT_ORDERS = {
  "Highest score first": (object) => -object.index,
  "Lowest score first": (object) => object.index,
  "Most typical first": typicality,
  "Least typical first": (object) => -typicality(object),
};

const routedGroup = () => groupById.get(Number(state.route.get("id") ?? NaN));

/** The categories' ids in the order that they had when the reader began to step through them. */
let tour;

/** Returns the link to the previous or next category. Drops and merges do not move the place. */
function neighbour(by) {
  const own = Number(state.route.get("id"));
  if (!tour?.includes(own)) tour = [...groupsBySize(), ...groupsBySize({ dropped: true })].flatMap(({ id, ids }) => (ids.length ? ids : id));
  const [at, live] = [tour.indexOf(own), new Set(groupsBySize())];
  const seen = new Set(by > 0 ? tour.slice(0, at + 1).map((id) => groupById.get(id)) : [routedGroup()]);
  const ahead = by > 0 ? tour.slice(at + 1) : tour.slice(0, Math.max(0, at)).reverse();
  const id = ahead.find((each) => live.has(groupById.get(each)) && !seen.has(groupById.get(each)));
  return id !== undefined && link({ view: "category", id });
}

const categoryPage = {
  parent: "categories",
  get title() {
    return legible(routedGroup().name);
  },
  items: () => highestFirst(routedGroup().objects.filter(reaches), picked("Order", OBJECT_ORDERS)).map(itemOf),
  draw() {
    const [group, items] = [routedGroup(), this.items()];
    const step = (label, href) => href && el("a.button", { href, "data-focus": label, "data-repeats": "" }, label);
    const size = sizeOf(group);
    const lead = [
      counted(size, "object"),
      items.length < size && `, of which ${number(items.length)} are shown`,
      group.isDropped && " · dropped, and left out of exports",
    ];
    const tile = ({ object }) => objectTile(object, scoreText(object));
    const tools = [button("Select all", "all", selectAll), actions(group), menu("Order", OBJECT_ORDERS)];
    return el(
      "div",
      { "data-category": group.id, "data-focus": "page", tabindex: -1 },
      topBar("Categories", link({ view: "categories" }), step("Previous", neighbour(-1)), step("Next", neighbour(1))),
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
