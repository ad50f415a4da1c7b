// The dialog that offers categories, the most similar first.

/** `like` gives the embedding to compare with. With `onNew`, a name that is typed is offered too. */
function askGroup(title, like, onGroup, { except, onNew } = {}) {
  const dialog = $("#picker");
  const [box, list] = [$("input", dialog), $(".choices", dialog)];
  const option = (action, ...content) => el("button", { onclick: () => (dialog.close(), action()) }, content);
  const known = (group) =>
    option(
      () => onGroup(group),
      el("span", {}, dot(group), nameText(group), el("small", {}, counted(sizeOf(group), "object"))),
      examplesOf(group, 4).map((object) => cutOut(object, "picker")),
    );
  box.oninput = () => {
    const typed = box.value.trim();
    const fitting = groupsLike(like()).filter((group) => group !== except && matches(group.name, typed));
    const same = fitting.filter(({ name }) => name === typed);
    // Enter takes what was typed, so that "pawn" can be made beside "white pawn".
    const fresh = onNew && typed && !same.length && option(() => onNew(typed), el("span", {}, "New name: ", el("strong", {}, legible(typed))));
    enterable(fill(list, fresh, [...new Set([...same, ...fitting])].slice(0, 50).map(known)));
  };
  box.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    list.firstElementChild?.[event.key === "Enter" ? "click" : "focus"]();
  };
  fill($("h2", dialog), title);
  box.value = "";
  box.placeholder = onNew ? "Find a category, or type a new name" : "Find a category";
  box.oninput();
  dialog.showModal();
}

function askMerge(group) {
  const title = ["Merge ", nameText(group), " with…"];
  askGroup(title, () => centroidOf(group), (other) => merge(group, other), { except: group });
}

function askName(title, like, onName) {
  const onNew = (text, name = checkedName(text)) => name && onName(name);
  askGroup(title, like, ({ name }) => onName(name), { onNew });
}
