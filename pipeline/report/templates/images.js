// The grids of images: all of them, and the groups of near-duplicates.

const bestOf = (image) => image.objects.find(isShown)?.index ?? objects.length;
const countIn = (image) => image.objects.filter(isShown).length;

const IMAGE_KINDS = {
  "All images": () => true,
  "With objects": countIn,
  "With no object": (image) => !countIn(image),
  "With corrections": (image) => image.objects.some(({ edit }) => edit),
};
const IMAGE_ORDERS = {
  "By path": () => 0,
  "Highest score first": (a, b) => bestOf(a) - bestOf(b),
  "Most objects first": (a, b) => countIn(b) - countIn(a),
};

const imagesView = {
  title: "Images",
  count: () => data.imageCount,
  items() {
    const query = choice("filter", "");
    // "12" must not find "category 12", though that whole name does.
    const fits = ({ name, isNamed }) => (isNamed ? matches(name, query) : name === folded(query.trim()));
    const named = new Set(groups.filter(fits));
    const isNamed = (object) => named.has(groupOf(object)) && isShown(object);
    const isPath = (image) => matches(image.key, query) || folded(sourceOf(image)).startsWith(folded(query.trim()));
    return images
      .filter((image) => isPath(image) || image.objects.some(isNamed))
      .filter(picked("Show", IMAGE_KINDS))
      .sort(picked("Order", IMAGE_ORDERS))
      .map((image) => ({ image }));
  },
  draw() {
    const items = this.items();
    const lead =
      items.length < images.length
        ? `${number(items.length)} of ${counted(images.length, "image")}.`
        : `${number(sum(data.bestLevels.slice(state.level)))} of ${number(data.imageCount)} have an object.`;
    const tools = [filterBox("Filter by path or name"), menu("Show", IMAGE_KINDS), menu("Order", IMAGE_ORDERS)];
    return [
      header("Images", lead, tools, layerToggles()),
      sampleNotice(),
      items.length
        ? paged(grid("images"), items, ({ image }) => imageTile(image), 36)
        : nothing("No image matches", isSample && "Only the sample is searched."),
    ];
  },
};

const duplicatesByGroup = new Map();
for (const image of images.filter(({ duplicateCount }) => duplicateCount > 1)) {
  if (!duplicatesByGroup.has(image.duplicateGroup)) duplicatesByGroup.set(image.duplicateGroup, []);
  duplicatesByGroup.get(image.duplicateGroup).push(image);
}
const duplicateSets = [...duplicatesByGroup.values()]
  .filter((duplicates) => duplicates.length > 1)
  .sort((a, b) => b[0].duplicateCount - a[0].duplicateCount);

const sizeText = (image) => `${number(image.width)} × ${number(image.height)} pixels`;
const duplicateTile = (image, place) => imageTile(image, place, sizeText(image));

const duplicatesView = {
  title: "Near-duplicates",
  count: () => data.duplicateGroupCount,
  items: () => duplicateSets.flat().map((image) => ({ image })),
  draw() {
    const set = (duplicates) => {
      const [{ duplicateCount, duplicateGroup }] = duplicates;
      const shown = duplicates.length < duplicateCount && `, of which ${number(duplicates.length)} are shown`;
      return el(
        "section.duplicates",
        {},
        el("h2", {}, counted(duplicateCount, "image"), shown),
        paged(grid("images"), duplicates, duplicateTile, 12, `duplicates-${duplicateGroup}`),
      );
    };
    const lead = "Copies of one picture, largest group first. Exports keep each group on one side of a split.";
    const sampled = `They show ${number(duplicateSets.length)} of the ${counted(data.duplicateGroupCount, "group")}.`;
    return [
      header("Near-duplicates", lead, data.duplicateGroupCount && layerToggles()),
      duplicateSets.length < data.duplicateGroupCount && notice(el("strong", {}, "The pictures are a sample. "), sampled),
      data.duplicateGroupCount
        ? paged(el("div.duplicate-sets"), duplicateSets, set, 12)
        : nothing("No near-duplicates", "No image is a copy of another."),
    ];
  },
};
