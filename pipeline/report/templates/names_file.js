// The names file, by the rules of pipeline/snapshot/names.py.

const REVISION = data.revisions.at(-1);
const defaultName = (id) => (id === UNCATEGORISED ? "uncategorised" : `category ${id}`);

/** Names that look the same are the same. Throws for one that `export` would refuse. */
function tidyName(value) {
  if (typeof value !== "string" && !Number.isInteger(value)) {
    throw new Error(`the name ${JSON.stringify(value).slice(0, 80)} is not text in quotes`);
  }
  const name = String(value).replace(/[\s\x1c-\x1f\x85]+/g, " ").trim().normalize("NFC");
  const { characters } = data.nameLimits;
  if ([...name].length > characters) throw new Error(`a name is over ${characters} characters`);
  if (/[\p{Cc}\p{Cs}\ufffe\uffff]/u.test(name)) throw new Error("a name holds a control character");
  return name;
}

function categoryId(value) {
  const text = String(value).trim().toLowerCase();
  if (text === defaultName(UNCATEGORISED)) return UNCATEGORISED;
  const match = /^(?:category )?(-1|\+?\d{1,9})(?:\.0+)?$/.exec(text);
  if (!match) throw new Error(`“${String(value).slice(0, 80)}” is not a category’s id`);
  return Number(match[1]);
}

function parseBox(value, subject) {
  if (value === null || value === undefined) return null;
  const isEdge = (edge) => typeof edge === "number" && Math.abs(edge) < 1e9;
  if (Array.isArray(value) && value.length === 4 && value.every(isEdge) && value[0] < value[2] && value[1] < value[3]) return value;
  throw new Error(`${subject} has ${JSON.stringify(value).slice(0, 80)}, which is not a box [x0, y0, x1, y1]`);
}

function parseEdit(pairs, subject) {
  const { key, content, was, box, name, ...unknown } = Object.fromEntries(pairs.map(([part, value]) => [part.trim().toLowerCase(), value]));
  if (typeof key !== "string" || box === undefined || Object.keys(unknown).length) {
    throw new Error(`${subject} needs “key” and “box”, and may add “content”, “was” and “name”`);
  }
  if (content && !/^[0-9a-f]{16}$/i.test(content)) throw new Error(`${subject} needs 16 hex digits as its “content”`);
  const edit = { key, content: content ? String(content).toLowerCase() : undefined, was: parseBox(was, subject), box: parseBox(box, subject), name: tidyName(name ?? "") };
  if (!(edit.box ? edit.name : edit.was)) throw new Error(`${subject} needs a “box” with a “name”, or “was” with a null “box”`);
  return edit;
}

/** Which of its image's objects an edit is about. */
const subjectOf = ({ was, box }) => (was ? `${was}` : `drawn ${box}`);

function parseNames(text) {
  // JSON.parse would keep only the last of a key that is given twice, so each key gets a number.
  let serial = 0;
  const numbered = (string, colon) => (colon ? `"${serial++}:${string.slice(1)}` : string);
  const content = JSON.parse(text.replace(/"(?:[^"\\]|\\.)*"(\s*:)?/g, numbered));
  const pairs = (value, otherwise) => {
    if (value?.constructor !== Object) throw new Error(otherwise);
    return Object.entries(value).map(([key, each]) => [key.slice(key.indexOf(":") + 1), each]);
  };
  const [names, drop, edits] = [new Map(), new Set(), []];
  let revision = "";
  for (const [key, value] of pairs(content, "it is not a JSON object")) {
    const part = key.trim().toLowerCase();
    if (part === "revision") {
      revision = String(value || "").trim().toLowerCase();
    } else if (part === "drop") {
      for (const id of [value ?? []].flat()) drop.add(categoryId(id));
    } else if (part === "objects") {
      [value ?? []].flat().forEach((entry, at) => {
        const subject = `entry ${at + 1} of “objects”`;
        edits.push(parseEdit(pairs(entry, `${subject} is not a JSON object`), subject));
      });
    } else if (part === "names") {
      for (const [each, given] of pairs(value ?? {}, "“names” does not map ids to names")) {
        const [id, name] = [categoryId(each), tidyName(given ?? "")];
        if (name && (names.get(id) ?? name) !== name) throw new Error(`${id} has two names`);
        if (name) names.set(id, name);
      }
    } else {
      throw new Error(`it has “${key.slice(0, 80)}”, which is not “names”, “drop” or “objects”`);
    }
  }
  return { names, drop, edits, revision };
}

/** Each edit takes one line. */
function namesText({ names, drop, edits }) {
  const content = { names: Object.fromEntries(names), drop: [...drop].sort((a, b) => a - b), revision: REVISION };
  const lines = edits.map((edit) => `    ${JSON.stringify(edit)}`).join(",\n");
  return `${JSON.stringify(content, null, 2).slice(0, -2)}${lines && `,\n  "objects": [\n${lines}\n  ]`}\n}\n`;
}
