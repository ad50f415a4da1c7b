// Undo and redo, and the unsaved draft, which the browser keeps and other tabs share.

const draftKey = (revision) => `names:${data.draftKey}:${revision}`;
const DRAFT = draftKey(REVISION);
const CHANGED = "The collection has changed since: check that the names still fit.";
const givenText = namesText(withoutTaughtNames(parseNames(JSON.stringify(data.names))));
const work = { undone: [], done: [], text: givenText, savedText: givenText, isKept: true };

const isUnsaved = () => work.text !== work.savedText;

function withoutTaughtNames(file) {
  return { ...file, names: new Map([...file.names].filter(([id, name]) => name !== data.taughtNames[id])) };
}

function adopt(adopted) {
  naming = adopted;
  work.text = namesText(naming);
  regroup();
}

/** Category ids survive changes to the collection, so unsaved names do too. */
function adoptDraft() {
  const draft = data.revisions.map((each) => kept.read(draftKey(each))).findLast(Boolean);
  work.savedText = namesText(parseNames(draft?.savedText ?? givenText));
  adopt({ ...parseNames(draft?.text ?? givenText), former: new Map(draft?.former) });
  if (naming.revision !== REVISION) toast(`Your earlier names are back. ${CHANGED}`, { alarm: true });
}

function keepDraft() {
  work.isKept = kept.write(DRAFT, { text: work.text, savedText: work.savedText, former: [...naming.former] });
  refresh();
}

/** Everything that was decided, as separate facts: "part subject" to [part, subject, value]. */
function facts() {
  const all = [
    ...[...naming.names].map((pair) => ["names", ...pair]),
    ...[...naming.former].map((pair) => ["former", ...pair]),
    ...[...naming.drop].map((id) => ["drop", id, true]),
    ...naming.edits.map((edit) => ["edits", `${edit.key} ${subjectOf(edit)}`, edit]),
  ];
  return new Map(all.map((fact) => [`${fact[0]} ${fact[1]}`, JSON.stringify(fact)]));
}

function adoptFacts(known) {
  const parts = Object.groupBy([...known.values()].map((text) => JSON.parse(text)), ([part]) => part);
  const [names, former, drop, edits] = ["names", "former", "drop", "edits"].map(
    (part) => new Map(parts[part]?.map((fact) => fact.slice(1))),
  );
  adopt({ names, former, drop: new Set(drop.keys()), edits: [...edits.values()] });
  keepDraft();
}

/** Makes one change that can be undone, and says what it was. */
function change(said, alter) {
  const before = facts();
  alter();
  const after = facts();
  const keys = [...new Set([...before.keys(), ...after.keys()])].filter((key) => before.get(key) !== after.get(key));
  if (!keys.length) return;
  work.done.push({ said, changes: keys.map((key) => [key, before.get(key), after.get(key)]) });
  work.undone = [];
  adoptFacts(after);
  toast(`${said}.`);
}

/** Only the step's own facts change, and not those that another tab has changed since. */
function travel(from, to, verb) {
  const step = from.pop();
  if (!step) return toast(`Nothing to be ${verb.toLowerCase()}.`);
  const known = facts();
  for (const [key, wanted] of step.changes.filter(([key, , present]) => known.get(key) === present)) {
    if (wanted) known.set(key, wanted);
    else known.delete(key);
  }
  to.push({ ...step, changes: step.changes.map(([key, before, after]) => [key, after, before]) });
  adoptFacts(known);
  toast(`${verb}: ${step.said}.`);
}

const undo = () => travel(work.done, work.undone, "Undone");
const redo = () => travel(work.undone, work.done, "Redone");

adoptDraft();
