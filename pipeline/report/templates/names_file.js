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

function parseNames(text) {
  // JSON.parse would keep only the last of a key that is given twice, so each key gets a number.
  let serial = 0;
  const numbered = (string, colon) => (colon ? `"${serial++}:${string.slice(1)}` : string);
  JSON.parse(text); // so that an error names a place in the text as it was written
  const content = JSON.parse(text.replace(/"(?:[^"\\]|\\.)*"(\s*:)?/g, numbered));
  const pairs = (value, otherwise) => {
    if (value?.constructor !== Object) throw new Error(otherwise);
    return Object.entries(value).map(([key, each]) => [key.slice(key.indexOf(":") + 1), each]);
  };
  const [names, drop] = [new Map(), new Set()];
  let revision = "";
  for (const [key, value] of pairs(content, "it is not a JSON object")) {
    const part = key.trim().toLowerCase();
    if (part === "revision") {
      revision = String(value || "").trim().toLowerCase();
    } else if (part === "drop") {
      for (const id of [value ?? []].flat()) drop.add(categoryId(id));
    } else if (part === "names") {
      for (const [each, given] of pairs(value ?? {}, "“names” does not map ids to names")) {
        const [id, name] = [categoryId(each), tidyName(given ?? "")];
        if (name && (names.get(id) ?? name) !== name) throw new Error(`${id} has two names`);
        if (name) names.set(id, name);
      }
    } else {
      throw new Error(`it has “${key.slice(0, 80)}”, which is neither “names” nor “drop”`);
    }
  }
  return { names, drop, revision };
}

function namesText({ names, drop }) {
  const content = { names: Object.fromEntries(names), drop: [...drop].sort((a, b) => a - b) };
  return `${JSON.stringify({ ...content, revision: REVISION }, null, 2)}\n`;
}
