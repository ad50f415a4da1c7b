// The sidebar: the views, the slider, the names and the theme.

const views = {
  categories: overview,
  map: mapView,
  images: imagesView,
  rare: rareView,
  duplicates: duplicatesView,
  files: filesView,
  ...(data.figures.length ? { method: methodView } : {}),
  category: categoryPage,
};
const tabs = Object.keys(views).filter((name) => !views[name].parent);

function viewName() {
  const name = state.route.get("view");
  return tabs.includes(name) || (name === "category" && routedGroup()) ? name : "categories";
}

const currentView = () => views[viewName()];

fill($("nav"), tabs.map((view) => el("a", { href: link({ view }) }, views[view].title, el("small"))));

function setLevel(level) {
  state.level = clamp(level, 0, 100);
  try {
    sessionStorage.setItem(LEVEL, state.level); // for a reload, not for the next visit
  } catch {} // the slider works without
  refresh();
}

const LEVEL = `findling:level:${data.draftKey}:${data.start}`;
try {
  state.level = Number(sessionStorage.getItem(LEVEL) ?? data.start);
} catch {}

function drawHistogram() {
  const counts = Array(101).fill(0);
  for (const category of data.categories.filter(({ id }) => !naming.drop.has(id))) {
    category.levels.forEach((level, at) => (counts[level] += category.counts[at]));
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
    $("small", tab).textContent = count === undefined ? "" : number(count);
    tab.ariaCurrent = tabs[at] === (currentView().parent ?? viewName()) ? "page" : null;
  });
  $("#slider").value = $("#score").value = hundredths(state.level);
  $("#tally").textContent = counted(drawHistogram(), "object");
  $("#reset").hidden = state.level === data.start;
  const sized = groupsBySize().filter((group) => !isLeftover(group));
  $("#progress").textContent = `${sized.filter(({ isNamed }) => isNamed).length} of ${sized.length}`;
  $("#undo").ariaDisabled = !edits.done.length;
  $("#redo").ariaDisabled = !edits.undone.length;
  const risk = edits.isKept ? "This browser keeps them meanwhile." : "They are lost if you leave.";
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
