// The profiles that the page holds, merged into one tree.

/** @typedef {{key: string, name: string, kind: number, file: string, module: string, hash: number}} Func */

/**
 * @param {Owner} owner
 * @param {...string} keys The first that the owner has counts
 */
function attributeOf({ resource }, ...keys) {
  for (const key of keys) {
    const found = resource.attributes.find((attribute) => attribute[0] === key);
    if (found) return String(found[1]);
  }
  return "";
}

/**
 * A name alone, and with its number.
 * @param {string} name
 * @param {string | number} id
 */
const nameAndInstance = (name, id) => [name, id ? `${name} (${id})`.trim() : ""];

/**
 * An owner passes a filter if one of its values is the one that was chosen.
 * @type {{key: string, label: string, values: (owner: Owner) => string[]}[]}
 */
const FILTERS = [
  { key: "service", label: "Service", values: (owner) => [attributeOf(owner, "service.name")] },
  { key: "version", label: "Version", values: (owner) => [attributeOf(owner, "service.version")] },
  {
    key: "container",
    label: "Container",
    values: (owner) => [
      attributeOf(owner, "k8s.container.name", "container.name") ||
        attributeOf(owner, "container.id").slice(0, 12),
    ],
  },
  { key: "pod", label: "Pod", values: (owner) => [attributeOf(owner, "k8s.pod.name", "k8s.pod.uid")] },
  {
    key: "process",
    label: "Process",
    values: (owner) => nameAndInstance(owner.resource.name, attributeOf(owner, "process.pid")),
  },
  {
    key: "thread",
    label: "Thread",
    values: ({ thread }) => (thread ? nameAndInstance(thread[1], thread[0]) : []),
  },
];

/**
 * For each filter.
 * @param {Owner} owner
 */
const filterValuesOf = (owner) => (owner.values ??= FILTERS.map(({ values }) => values(owner)));

/** @param {Place} place */
const exactKey = ({ kind, name, file }) =>
  `${KINDS[kind].id}:${name}${KINDS[kind].isScript ? `@${file}` : ""}`;

/**
 * How to tell functions apart in two files, which may come from other folders and other formats.
 * @param {Pack[]} packs
 * @returns {(place: Place) => string}
 */
function keyAcrossFiles(packs) {
  const allHave = (/** @type {(place: Place) => boolean} */ test) =>
    packs.every((pack) => pack.places.some(test));
  const hasProcesses = allHave((place) => place.kind === PROCESS);
  const hasFiles = allHave((place) => KINDS[place.kind].isScript);
  return ({ kind, name, file }) => {
    if (hasProcesses && kind === PROCESS) return `process:${name}`;
    return hasFiles && KINDS[kind].isScript ? `${name}@${baseName(file)}` : name;
  };
}

class Dataset {
  /** @type {Func[]} */
  functions = [{ key: "", name: "all", kind: PROCESS, file: "", module: "", hash: 0 }];
  /** @type {Map<string, number>} */
  functionsByKey = new Map();
  tree = new Tree(this.functions);
  /** @type {Pack[]} */
  packs = [];
  /** Whether the packs are the two sides of `stacktap diff`. */
  isDiff = false;
  #keyOf = exactKey;

  /** @param {Pack[]} packs @param {boolean} isDiff */
  constructor(packs, isDiff) {
    this.isDiff = isDiff;
    if (isDiff) this.#keyOf = keyAcrossFiles(packs);
    for (const pack of packs) this.add(pack);
  }

  /** @param {Pack} pack */
  add(pack) {
    const { tree } = this,
      { parent, place, node } = pack.sites;
    const funcOfPlace = Int32Array.from(pack.places.map((place) => this.#functionAt(place)));
    tree.reserve(node.length);
    for (let site = 1; site < node.length; site++)
      node[site] = tree.descend(node[parent[site]], funcOfPlace[place[site]]);
    this.packs.push(pack);
  }

  /** @param {Place} place */
  #functionAt(place) {
    const key = this.#keyOf(place),
      { name, kind, file, module } = place;
    let index = this.functionsByKey.get(key);
    if (index === undefined) {
      this.functionsByKey.set(key, (index = this.functions.length));
      this.functions.push({ key, name, kind, file, module, hash: hashText(key) });
    }
    return index;
  }

  /** The names of the profile types; in a diff, of those that both sides have. */
  get types() {
    const lists = this.packs.map((pack) => pack.events.map((event) => event.name));
    return [...new Set(lists.flat())].filter(
      (type) => !this.isDiff || lists.every((list) => list.includes(type)),
    );
  }

  /** @returns {Span} */
  get span() {
    const spans = this.packs.map((pack) => pack.span);
    return spans.reduce((a, b) => [Math.min(a[0], b[0]), Math.max(a[1], b[1])], spans[0] ?? [0, 0]);
  }

  get hasTimes() {
    return !this.isDiff && this.packs.some((pack) => pack.hasTimes);
  }
}

/**
 * @typedef {{packs: Pack[], type: string, filters: Record<string, string>, span: Span | null}} Query
 */

/**
 * Visits the samples that a query picks.
 * @param {Query} query
 * @param {(pack: Pack) => (sample: number) => void} visitorFor
 */
function eachSample({ packs, type, filters, span }, visitorFor) {
  const [from, to] = span ?? [-Infinity, Infinity];
  const chosen = FILTERS.map(({ key }) => filters[key]);
  for (const pack of packs.filter((pack) => pack.span[0] < to && pack.span[1] >= from)) {
    const { event, owner, link, time } = pack.samples,
      isInTrace = linksPassing(pack, filters.trace),
      visit = visitorFor(pack);
    const isOfType = pack.events.map((event) => event.name === type);
    const passes = pack.owners.map((owner) =>
      chosen.every((value, filter) => !value || filterValuesOf(owner)[filter].includes(value)),
    );
    for (let sample = 0; sample < time.length; sample++) {
      if (isInTrace && !isInTrace[link[sample]]) continue;
      if (isOfType[event[sample]] && passes[owner[sample]] && time[sample] >= from && time[sample] < to)
        visit(sample);
    }
  }
}
