// Saves and loads the names file.

function nextCommands() {
  const command = (text) => el("code", {}, legible(`findling ${text}`));
  const options = `--names names.json --format yolo --min-score ${hundredths(state.level)}`;
  return [
    "Export the objects as they are here:",
    command(`export ${data.storeInShell} dataset ${options}`),
    "Or let findling learn from your corrections, and label the rest likewise:",
    command(`teach ${data.storeInShell} --labels names.json`),
  ];
}

function saveNames() {
  work.savedText = work.text;
  const href = URL.createObjectURL(new Blob([work.text], { type: "application/json" }));
  el("a", { href, download: "names.json" }).click();
  keepDraft();
  toast([el("strong", {}, "Look for names.json among your downloads."), nextCommands()], { stays: true });
}

async function readNames(file) {
  if (file.size > data.nameLimits.bytes) throw new Error("it is too large");
  let text;
  try {
    // Unlike file.text(), this refuses bytes that are not UTF-8 instead of replacing them.
    text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    JSON.parse(text);
  } catch {
    throw new Error(text === undefined ? "it is not UTF-8 text" : "it is not JSON");
  }
  return withoutTaughtNames(parseNames(text));
}

/** Resolves to "replace", "add" or "". */
function askHowToLoad() {
  const dialog = $("#unsaved");
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

async function loadNames(file) {
  const refuse = (why) => toast(`${file.name} was not loaded: ${why}`, { alarm: true });
  let loaded;
  try {
    loaded = await readNames(file);
  } catch (error) {
    return refuse(`${error.message}. Choose a names.json that this page saved.`);
  }
  if (loaded.revision && !data.revisions.includes(loaded.revision)) {
    return refuse("it is from another store, or a newer report. To load it anyway, delete its “revision”.");
  }
  const how = isUnsaved() ? await askHowToLoad() : "replace";
  if (!how) return;
  const mine = how === "add" ? naming : { names: [], drop: [], edits: [], former: new Map() };
  change(`Loaded ${file.name}`, () => {
    const [names, drop] = [new Map([...loaded.names, ...mine.names]), new Set([...loaded.drop, ...mine.drop])];
    naming = { names, drop, edits: [...loaded.edits, ...mine.edits], former: mine.former };
  });
  if (how === "replace") work.savedText = work.text;
  keepDraft();
  const ids = new Set([...loaded.names.keys(), ...loaded.drop]);
  const unknown = [...ids].filter((id) => id !== UNCATEGORISED && !categories.has(id));
  const warnings = [
    loaded.revision && loaded.revision !== REVISION && CHANGED,
    unknown.length && `This store has no category ${unknown.slice(0, 20).join(", ")}.`,
  ].filter(Boolean);
  toast([`Loaded ${file.name}.`, ...warnings].join(" "), { alarm: warnings.length > 0 });
}
