// The grids of images: all of them, and the groups of near-duplicates.

const bestOf = (image) => image.objects.find(isShown)?.index ?? objects.length;
const countIn = (image) => image.objects.filter(isShown).length;

const IMAGE_KINDS = {
  "All images": () => true,
  "With objects": countIn,
  "With no object": (image) => !countIn(image),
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
    const isNamed = (object) => isShown(object) && matches(groupOf(object).name, query);
    return images
      .filter((image) => matches(image.key, query) || image.objects.some(isNamed))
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

const twinsByGroup = new Map();
for (const image of images.filter(({ twinCount }) => twinCount > 1)) {
  if (!twinsByGroup.has(image.twinGroup)) twinsByGroup.set(image.twinGroup, []);
  twinsByGroup.get(image.twinGroup).push(image);
}
const twinSets = [...twinsByGroup.values()]
  .filter((twins) => twins.length > 1)
  .sort((a, b) => b[0].twinCount - a[0].twinCount);

const sizeText = (image) => `${number(image.width)} × ${number(image.height)} pixels`;
const twinTile = (image, place) => imageTile(image, place, sizeText(image));

const duplicatesView = {
  title: "Near-duplicates",
  count: () => data.twinGroupCount,
  items: () => twinSets.flat().map((image) => ({ image })),
  draw() {
    const set = (twins) => {
      const [{ twinCount, twinGroup }] = twins;
      const shown = twins.length < twinCount && `, of which ${number(twins.length)} are shown`;
      return el(
        "section.twins",
        {},
        el("h2", {}, counted(twinCount, "image"), shown),
        paged(grid("images"), twins, twinTile, 12, `twins-${twinGroup}`),
      );
    };
    const lead = "Copies of one picture, largest group first. Exports keep each group on one side of a split.";
    const sampled = `They show ${number(twinSets.length)} of the ${counted(data.twinGroupCount, "group")}.`;
    return [
      header("Near-duplicates", lead, data.twinGroupCount && layerToggles()),
      twinSets.length < data.twinGroupCount && notice(el("strong", {}, "The pictures are a sample. "), sampled),
      data.twinGroupCount
        ? paged(el("div.twin-sets"), twinSets, set, 12)
        : nothing("No near-duplicates", "No image is a copy of another."),
    ];
  },
};
