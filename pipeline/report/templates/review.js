// Review: active learning by uncertainty and diversity. The doubtful come first, and none like another.

const REVIEW_OBJECTS = 48;
const REVIEW_IMAGES = 24;
const SCORE_DOUBT = 12; // in levels: how far from the slider an object is still in doubt
const CLASS_DOUBT = 0.06; // in cosine: the lead over the next category at which doubt falls by e

/** Returns each uncorrected object's doubt, from 0 to 1, and the question that it raises. */
function doubts() {
  const rivals = groupsBySize().filter((group) => !isLeftover(group)).slice(0, 100);
  const rejected = centroid(objects.filter(({ isRejected }) => isRejected));
  const isOpen = (object) => !object.edit && !groupOf(object).isDropped && object.level >= state.level - SCORE_DOUBT;
  return evenlySpaced(found.filter(isOpen), 3000).map((object) => {
    const [vector, own] = [vectorOf(object), typicality(object)];
    const lead = (centre) => (centre ? own - cosine(vector, centre) : Infinity);
    const doubt = (centre) => Math.exp(-Math.max(0, lead(centre)) / CLASS_DOUBT);
    const rival = minBy(rivals.filter((group) => group !== groupOf(object)), (group) => lead(centroidOf(group)));
    const nearness = 0.8 * Math.exp(-Math.abs(object.level - state.level) / SCORE_DOUBT);
    const questions = [
      { object, doubt: nearness, question: reaches(object) ? "an object at all?" : "missed?" },
      reaches(object) && rival && { object, doubt: doubt(centroidOf(rival)), question: `or ${legible(rival.name)}?` },
      reaches(object) && { object, doubt: doubt(rejected), question: "like those rejected" },
    ];
    return minBy(questions.filter(Boolean), (each) => -each.doubt);
  });
}

/** Greedily: each choice, like each earlier correction, lowers the worth of those that resemble it. */
function worthMost(open) {
  const worth = new Map(open.map((each) => [each, each.doubt]));
  const discount = (taken) => {
    for (const [each, value] of worth) {
      const novelty = clamp((1 - cosine(vectorOf(each.object), vectorOf(taken))) / 0.3, 0.2, 1);
      const repeats = (each.object.image === taken.image) + (groupOf(each.object) === groupOf(taken)) / 4;
      worth.set(each, value * novelty * 0.7 ** repeats);
    }
  };
  evenlySpaced(objects.filter(({ edit }) => edit), 50).forEach(discount);
  const chosen = [];
  while (worth.size && chosen.length < REVIEW_OBJECTS) {
    chosen.push(minBy(worth.keys(), (each) => -worth.get(each)));
    worth.delete(chosen.at(-1));
    discount(chosen.at(-1).object);
  }
  return chosen;
}

/** Doubt in many categories counts for more than much of it in one. Near-duplicates count once. */
function doubtfulImages(open) {
  const byImage = Map.groupBy(open, ({ object }) => object.image);
  const worth = (image) => {
    const byGroup = Map.groupBy(byImage.get(image), ({ object }) => groupOf(object));
    return sum([...byGroup.values()].map((each) => Math.sqrt(sum(each.map(({ doubt }) => doubt)))));
  };
  const ranked = highestFirst([...byImage.keys()].filter(({ problem }) => !problem), worth);
  const distinct = [...Map.groupBy(ranked, (image) => image.duplicateGroup).values()].map(([first]) => first);
  return distinct.slice(0, REVIEW_IMAGES).map((image) => {
    const count = byImage.get(image).filter(({ doubt }) => doubt > 0.4).length;
    return { image, question: `${counted(count, "object")} in doubt` };
  });
}

const REVIEW_KINDS = {
  Objects: (open) => worthMost(open).map(({ object, question }) => ({ ...itemOf(object), question })),
  Images: doubtfulImages,
};

const reviewView = {
  title: "Review",
  items() {
    const rank = () => picked("Review", REVIEW_KINDS)(doubts());
    return details() ? whileOpen(`review ${state.level} ${choice("Review", "Objects")}`, rank) : [];
  },
  draw() {
    const items = this.items();
    const isImages = choice("Review") === "Images";
    const tile = ({ image, object, question }) =>
      object
        ? objectTile(object, [el("span", {}, dot(groupOf(object)), nameText(groupOf(object))), object.edit ? "done" : question])
        : imageTile(image, "", question);
    const again = () => {
      state.visit.clear();
      refresh();
    };
    const lead = isImages
      ? "The images with the most doubt. Open each, correct its objects, and draw those that were missed."
      : ["Correcting these would teach the most. Select some, then confirm ", kbd("c"), ", move ", kbd("g"), " or reject ", kbd("x"), " them."];
    return [
      header("Review", lead, menu("Review", REVIEW_KINDS), button("Next batch", "again", again)),
      sampleNotice(),
      items.length ? grid(isImages ? "images" : "tiles", items.map(tile)) : details() && nothing("Nothing is left to review"),
    ];
  },
};

const rejectedPage = {
  parent: "categories",
  title: "Rejected objects",
  items: () => objects.filter(({ isRejected, edit }) => isRejected && edit).map(itemOf),
  draw() {
    const items = this.items();
    const tile = ({ object }) => objectTile(object, nameText(groupOf(object)));
    return [
      topBar("Categories", link({ view: "categories" })),
      header(this.title, `${some(items)} left out of exports. Select any to restore them.`),
      paged(grid("tiles"), items, tile, 120),
    ];
  },
};
