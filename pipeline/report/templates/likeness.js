// What looks like what. It is worked out here, since it has to follow every correction.

let vectors;

/** Of unit length. Undefined for a drawn box, and until the details have loaded. */
function vectorOf({ index }) {
  if (!vectors && details()) {
    const text = atob(details().embeddings);
    const [all, channels] = [new Float32Array(text.length), text.length / found.length];
    for (let at = 0; at < text.length; at++) all[at] = (text.charCodeAt(at) << 24) >> 24;
    vectors = found.map((_, at) => normalised(all.subarray(at * channels, (at + 1) * channels)));
  }
  return vectors?.[index];
}

function cosine(a, b) {
  if (!a || !b) return 0;
  let total = 0;
  for (let at = 0; at < a.length; at++) total += a[at] * b[at];
  return total;
}

function normalised(vector) {
  const length = Math.sqrt(cosine(vector, vector)) || 1;
  for (let at = 0; at < vector.length; at++) vector[at] /= length;
  return vector;
}

/** Weighted by score, since weak candidates can outnumber the rest. Corrected objects count most. */
function centroid(members) {
  let total;
  for (const object of members) {
    const [vector, weight] = [vectorOf(object), object.edit ? 500 : object.level + 0.5];
    if (!vector) continue;
    total ??= new Float32Array(vector.length);
    for (let at = 0; at < vector.length; at++) total[at] += weight * vector[at];
  }
  return total && normalised(total);
}

const centroidOf = (group) => (group.centroid ??= centroid(group.objects));
const typicality = (object) => cosine(vectorOf(object), centroidOf(groupOf(object)));

function highestFirst(items, measure) {
  return items
    .map((item) => [item, measure(item)])
    .sort((a, b) => b[1] - a[1])
    .map(([item]) => item);
}

const groupsLike = (vector) =>
  highestFirst(groupsBySize(), (group) => (isLeftover(group) ? -1 : cosine(vector, centroidOf(group))));

/** Spherical k-means, started by splitting the loosest part again and again. It has no chance in it. */
function clusterings(members, most) {
  const settle = (among, centres, rounds) => {
    let parts;
    while (rounds--) {
      const nearest = (object) => minBy(centres, (centre) => -cosine(vectorOf(object), centre));
      parts = [...Map.groupBy(among, nearest).values()];
      centres = parts.map(centroid);
    }
    return parts;
  };
  const spread = (part, centre = centroid(part)) => sum(part.map((object) => 1 - cosine(vectorOf(object), centre)));
  const halves = (part) => {
    const tries = [0, 1, 2].map((third) => {
      const first = vectorOf(part[Math.floor((third * part.length) / 3)]);
      const unlike = highestFirst(part, (object) => -cosine(vectorOf(object), first));
      return settle(part, [first, centroid(unlike.slice(0, Math.ceil(part.length / 4)))], 4);
    });
    const centre = centroid(part);
    const outlier = minBy(part, (object) => cosine(vectorOf(object), centre));
    tries.push(settle(part, [centre, vectorOf(outlier)], 4));
    return minBy(tries, (parts) => sum(parts.map((each) => spread(each))));
  };
  const fitted = evenlySpaced(members, 600);
  const results = [[fitted]];
  while (results.length < Math.min(most, fitted.length)) {
    const [loosest, ...others] = highestFirst(results.at(-1), (part) => spread(part));
    results.push(settle(fitted, [...others, ...halves(loosest)].map(centroid), 4));
  }
  return results.map((parts) => ({ silhouette: silhouette(parts), parts: () => settle(members, parts.map(centroid), 1) }));
}

/** By distances to the centroids. An object that is alone in its part scores 0. */
function silhouette(parts) {
  const centres = parts.map(centroid);
  const score = (object, own) => {
    const distances = centres.map((centre) => Math.max(1e-6, 1 - cosine(vectorOf(object), centre)));
    const [[inside], outside] = [distances.splice(own, 1), Math.min(2, ...distances)];
    return (outside - inside) / Math.max(inside, outside);
  };
  if (parts.length < 2) return -1;
  return sum(parts.flatMap((part, own) => (part.length > 1 ? part.map((object) => score(object, own)) : []))) / parts.flat().length;
}
