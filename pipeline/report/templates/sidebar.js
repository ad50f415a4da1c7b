// The sidebar: the views, the slider, the names and the theme.

const views = {
  categories: overview,
  review: reviewView,
  map: mapView,
  images: imagesView,
  rare: rareView,
  duplicates: duplicatesView,
  files: filesView,
  ...(Object.keys(data.figures).length ? { method: methodView } : {}),
  category: categoryPage,
  split: splitPage,
  rejected: rejectedPage,
};
const tabs = Object.keys(views).filter((name) => !views[name].parent);

function viewName() {
  const name = state.route.get("view");
  return Object.hasOwn(views, name) && (!["category", "split"].includes(name) || routedGroup()) ? name : "categories";
}

const currentView = () => views[viewName()];

fill($("nav"), tabs.map((view) => el("a", { href: link({ view }) }, views[view].title, el("small"))));

function setLevel(level) {
  state.level = clamp(level, 0, 100);
  keepSession();
  refresh();
}

function drawHistogram() {
  const counts = Array(101).fill(0);
  for (const group of groups.filter(({ isDropped }) => !isDropped)) {
    group.counts.forEach((count, level) => (counts[level] += count));
  }
  const tallest = Math.log1p(Math.max(1, ...counts));
  const bar = (count, level) => {
    const height = (24 * Math.log1p(count)) / tallest;
    const className = level >= state.level && "kept";
    return count && el("rect", { x: level, y: 24 - height, width: 1.05, height, class: className });
  };
  fill($("#histogram"), counts.map(bar));
  return sum(counts.slice(state.level));
}

function drawSidebar() {
  $$("nav a").forEach((tab, at) => {
    const count = views[tabs[at]].count?.();
    $("small", tab).textContent = count?.toLocaleString("en") ?? "";
    tab.ariaCurrent = tabs[at] === (currentView().parent ?? viewName()) ? "page" : null;
  });
  $("#slider").value = $("#score").value = hundredths(state.level);
  $("#tally").textContent = counted(drawHistogram(), "object");
  $("#reset").hidden = state.level === data.start;
  const sized = groupsToName();
  $("#progress").textContent = `${sized.filter(({ isNamed }) => isNamed).length} of ${sized.length}`;
  const rejected = naming.edits.filter(({ box }) => !box).length;
  const rejectedLink = rejected && [" · ", el("a", { href: link({ view: "rejected" }) }, `${number(rejected)} rejected`)];
  fill($("#corrected"), naming.edits.length && [`${number(naming.edits.length - rejected)} corrected`, rejectedLink]);
  $("#undo").ariaDisabled = !work.done.length;
  $("#redo").ariaDisabled = !work.undone.length;
  const risk = work.isKept ? "This browser keeps them meanwhile." : "They are lost if you leave.";
  $("#saved").textContent = isUnsaved() ? `Changes are not saved yet. ${risk}` : "";
  $("#theme").textContent = isDark() ? "Light theme" : "Dark theme";
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const rootStyle = document.documentElement.style;
const isDark = () => (rootStyle.colorScheme ? rootStyle.colorScheme === "dark" : systemIsDark.matches);

/** Going back to the system's own theme follows the system again. */
function switchTheme() {
  const wantsDark = !isDark();
  rootStyle.colorScheme = wantsDark === systemIsDark.matches ? "" : wantsDark ? "dark" : "light";
  kept.write("theme", rootStyle.colorScheme);
  refresh();
}

rootStyle.colorScheme = kept.read("theme") ?? "";
systemIsDark.onchange = refresh;
$("#slider").oninput = ({ target }) => setLevel(Math.round(100 * target.value));
$("#reset").onclick = () => {
  setLevel(data.start);
  $("#slider").focus();
};
$("#save").onclick = saveNames;
$("#load").onclick = () => $("#file").click();
$("#file").onchange = async ({ target }) => {
  if (target.files.length) await loadNames(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
$("#undo").onclick = undo;
$("#redo").onclick = redo;
$("#theme").onclick = switchTheme;
$("#help").onclick = () => $("#keys").showModal();
$("#skip").onclick = () => main.focus();
