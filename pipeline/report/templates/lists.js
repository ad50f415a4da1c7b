// Rare objects, files that were not read, and a method's own figures.

const similarityOf = new Map(data.rare.map(([id, similarity]) => [objectById(id), similarity]));
similarityOf.delete(undefined); // not in the sample

const rareView = {
  title: "Rare objects",
  count: () => rareView.items().length,
  items: () => [...similarityOf.keys()].filter(isShown).map(itemOf),
  draw() {
    const items = this.items();
    const accepted = sum(
      data.categories.flatMap(({ levels, counts }) => counts.filter((_, at) => levels[at] >= data.start)),
    );
    const lead = `The objects least like any in another image, rarest first, of those that score at least ${hundredths(data.start)}. The figure is the mean likeness to the three nearest.`;
    const sampled = `They are the rarest of ${number(data.rareAmong)} of the ${number(accepted)} objects.`;
    const tile = ({ object }) => objectTile(object, `mean ${similarityOf.get(object)}% alike`);
    return [
      header("Rare objects", lead),
      data.rareAmong < accepted && notice(el("strong", {}, "These come from a sample. "), sampled),
      items.length ? grid("tiles", items.map(tile)) : nothing("No rare object at this score"),
    ];
  },
};

function listOf(key) {
  const first = images.filter((image) => image[key]).map((image) => [image.key, image[key]]);
  return { count: first.length, first };
}

const amongShown = isSample ? ", in the sample" : "";
const fileLists = [
  ["Failed", data.files.failed],
  ["Skipped", data.files.skipped],
  [`Read then, but not for this report${amongShown}`, listOf("problem")],
  [`Read, with a note${amongShown}`, listOf("note")],
].filter(([, { count }]) => count);

const filesView = {
  title: "Files",
  count() {
    const unread = data.files.failed.count + data.files.skipped.count;
    return unread ? `${number(unread)} not read` : "all read";
  },
  draw() {
    const row = ([key, reason]) =>
      el("tr", {}, el("th", { scope: "row" }, pathText(key)), el("td", {}, legible(reason)));
    const table = ([title, { count, first }]) => {
      const rows = first.filter((cells) => cells.some((cell) => matches(cell, choice("filter", ""))));
      const shown = first.length < count && `, of which the first ${number(first.length)} are listed`;
      return el(
        "section.files",
        {},
        el("h2", {}, title, " ", el("small", {}, counted(count, "file"), shown)),
        el("table", {}, el("tbody", {}, rows.map(row))),
      );
    };
    const { failed, skipped } = data.files;
    const lead = `${number(data.imageCount)} read, ${number(skipped.count)} skipped, ${number(failed.count)} failed.`;
    return [
      header("Files", lead, fileLists.length && filterBox("Filter by path or reason")),
      fileLists.length ? fileLists.map(table) : nothing("Every file was read", "None failed, and none was skipped."),
    ];
  },
};

const methodView = {
  title: "Method",
  draw: () => [
    header("Method", `How --method ${data.method} came to its categories.`),
    Object.entries(data.figures).map(([src, title]) => [el("h2", {}, title), el("img.figure", { src, alt: title })]),
  ],
};
