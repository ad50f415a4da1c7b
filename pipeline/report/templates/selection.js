// Selecting many objects, and the bar that acts on them.

const selection = new Set();
let lastTicked;

const objectIn = (node) => objectById(node?.closest("[data-object]")?.dataset.object);

/** What a correction applies to: the selection, or else the object that has the focus or is chosen. */
function objectsAtHand() {
  if (selection.size) return [...selection];
  const object = objectIn(document.activeElement.closest(".tile")) ?? (viewed() && chosenObject());
  if (object && object.image === viewed()?.image) point(object); // so that it stays, even if rejected
  return object ? [object] : [];
}

function withObjects(action) {
  const chosen = objectsAtHand();
  if (chosen.length) action(chosen);
  else toast("Select some objects first: click their circles, or press Space.");
}

const askMove = (chosen) =>
  askName([`Move ${some(chosen)} to…`], () => centroid(chosen), (name) => moveTo(chosen, name));

function setSelected(chosen, isSelected = true) {
  for (const object of chosen) selection[isSelected ? "add" : "delete"](object);
  drawSelection();
}

const clearSelection = () => setSelected([...selection], false);

function selectAll() {
  const listed = viewed()?.image.objects.filter(isOnStage) ?? currentView().items?.().map(({ object }) => object);
  setSelected(listed?.filter(Boolean) ?? []);
}

/** With `isRange`, also all the tiles back to the one that was last ticked. */
function tick(tile, isRange) {
  const [object, tiles] = [objectIn(tile), $$("main .tile, main .object-rows > *")];
  const ends = [tiles.findIndex((each) => objectIn(each) === lastTicked), tiles.indexOf(tile)];
  if (isRange && ends[0] >= 0) setSelected(tiles.slice(Math.min(...ends), Math.max(...ends) + 1).map(objectIn));
  else setSelected([object], !selection.has(object));
  lastTicked = object;
}

/** While anything is selected, a plain click selects too. */
function clickTile(event) {
  const isTicking = event.shiftKey || event.ctrlKey || event.metaKey || event.target.matches(".tick");
  if (!isTicking && !(selection.size && event.detail)) return;
  event.preventDefault();
  tick(event.currentTarget, event.shiftKey);
}

function drawSelection() {
  for (const object of selection) if (objectById(object.id) !== object) selection.delete(object);
  const ids = new Set([...selection].map(({ id }) => String(id)));
  for (const node of $$("main [data-object]")) node.classList.toggle("ticked", ids.has(node.dataset.object));
  if (!selection.size && $("#selection").contains(document.activeElement)) main.focus({ preventScroll: true });
  $("#selection").hidden = !selection.size;
  $("#selection output").value = `${number(selection.size)} selected`;
  $("#reject span").textContent = [...selection].every(({ isRejected }) => isRejected) ? "Restore" : "Reject";
}

$("#move").onclick = () => withObjects(askMove);
$("#confirm").onclick = () => withObjects(confirmAsRight);
$("#reject").onclick = () => withObjects(rejectOrRestore);
$("#all").onclick = selectAll;
$("#none").onclick = clearSelection;
