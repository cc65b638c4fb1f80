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
    key: "killed",
    label: "Killed",
    values: (owner) =>
      attributeOf(owner, "stacktap.oom_killed")
        ? nameAndInstance("for lack of memory", attributeOf(owner, "process.pid"))
        : [],
  },
  {
    key: "thread",
    label: "Thread",
    values: ({ thread }) => (thread ? nameAndInstance(thread[1], thread[0]) : []),
  },
  { key: "wait", label: "Wait", values: (owner) => [waitOf(owner)] },
];

/** Comes before a label's own key in that of its filter. */
const LABEL = "label:";
const MAX_FILTERS = FILTERS.length + 32;
/** The keys that say whose a sample is, as in the model's `resource.rs`. */
const RESERVED_KEY = /^(container|deployment|docker|host|k8s|os|process|profile|service|stacktap|systemd|thread)\./;

/** @param {string} name The label's own key */
function addLabelFilter(name) {
  if (FILTERS.length < MAX_FILTERS && FILTERS.every(({ key }) => key !== LABEL + name))
    FILTERS.push({ key: LABEL + name, label: name, values: (owner) => [attributeOf(owner, name)] });
}

/** @param {Owner} owner */
const waitOf = (owner) => attributeOf(owner, "stacktap.wait");

/** The types that `wall` adds up. */
const WALL_PARTS = ["cpu", "off_cpu"];

/** @param {Pack} pack */
const addsUpWall = ({ events }) =>
  events.every(({ name }) => name !== "wall") &&
  WALL_PARTS.every((part) => events.some(({ name, unit }) => name === part && unit === "nanoseconds"));

/**
 * For each of a pack's events, whether the type has its samples.
 * @param {Pack} pack
 * @param {string} type
 */
function eventsOfType(pack, type) {
  const names = type === "wall" && addsUpWall(pack) ? WALL_PARTS : [type];
  return pack.events.map(({ name }) => names.includes(name));
}

/**
 * For each filter.
 * @param {Owner} owner
 */
function filterValuesOf(owner) {
  if (owner.values?.length !== FILTERS.length) owner.values = FILTERS.map(({ values }) => values(owner));
  return owner.values;
}

/**
 * A function is known by its name and its source file or, for C, C++ and Rust, its binary, as in `stacktap report`.
 * @param {Place} place
 */
function keyOf({ kind, name, file, module }) {
  if (kind === PROCESS) return `process:${name}`;
  return `${name}@${((kind === NATIVE || kind === RUST) && module) || file}`;
}

const FRAME_CHOICES = ["script", "native"];

class Dataset {
  /** @type {Func[]} */
  functions = [{ key: "", name: "all", kind: PROCESS, file: "", module: "", hash: 0 }];
  /** @type {Map<string, number>} */
  functionsByKey = new Map();
  tree = new Tree(this.functions);
  /** @type {Pack[]} */
  packs = [];
  /** The packs hold one sample in this many. */
  stride = 1;

  /**
   * @param {Pack[]} packs
   * @param {string} mode Begins with `diff` if the packs are the two sides of `stacktap diff`
   * @param {string} frames One of FRAME_CHOICES, or empty for all
   */
  constructor(packs, mode, frames) {
    this.isDiff = mode.startsWith("diff");
    this.comparesAmounts = mode === "diff-amounts";
    this.frames = frames;
    // Only one side may know a function's language.
    if (this.isDiff) for (const pack of packs) pack.places.forEach((place) => this.#functionAt(place));
    for (const pack of packs) this.add(pack);
  }

  /** @param {string} frames */
  showFrames(frames) {
    this.frames = frames;
    this.tree = new Tree(this.functions);
    for (const pack of this.packs.splice(0)) this.add(pack);
  }

  /** @param {Pack} pack */
  add(pack) {
    const { tree, frames } = this,
      { parent, place, node, leaf } = pack.sites;
    const funcOfPlace = Int32Array.from(pack.places.map((place) => this.#functionAt(place)));
    const kinds = Array.from(funcOfPlace, (func) => this.functions[func].kind);
    const isMark = kinds.map((kind) => kind === PROCESS || (!!frames && kind === TRUNCATED));
    const isChosen = kinds.map(
      (kind, place) => !isMark[place] && (!frames || KINDS[kind].isScript === (frames === "script")),
    );
    // A stack with none of the chosen frames still counts in the total.
    const name = frames ? `[no ${frames} frames]` : "[no stack]";
    const standIn = this.#functionAt({ kind: OTHER, name, file: "", module: "", line: 0 });
    const reached = new Int32Array(node.length),
      hasChosen = new Uint8Array(node.length);
    tree.reserve(node.length);
    leaf[0] = tree.descend(0, standIn);
    for (let site = 1; site < node.length; site++) {
      const at = place[site],
        above = reached[parent[site]];
      node[site] = isChosen[at] || isMark[at] ? tree.descend(above, funcOfPlace[at]) : -1;
      reached[site] = node[site] < 0 ? above : node[site];
      hasChosen[site] = hasChosen[parent[site]] | +isChosen[at];
      leaf[site] = hasChosen[site] ? reached[site] : tree.descend(reached[site], standIn);
    }
    const keys = new Set(pack.owners.flatMap(({ resource }) => resource.attributes.map(([key]) => key)));
    for (const key of keys) if (!RESERVED_KEY.test(key)) addLabelFilter(key);
    this.packs.push(pack);
  }

  /** @param {Place} place */
  #functionAt(place) {
    const key = keyOf(place),
      { name, kind, file, module } = place;
    let index = this.functionsByKey.get(key);
    if (index === undefined) {
      this.functionsByKey.set(key, (index = this.functions.length));
      this.functions.push({ key, name, kind, file, module, hash: hashText(key) });
    }
    if (this.functions[index].kind === OTHER) this.functions[index].kind = kind;
    return index;
  }

  /** The names of the profile types; in a diff, of those that both sides have. */
  get types() {
    const lists = this.packs.map((pack) => [...pack.events.map(({ name }) => name), ...(addsUpWall(pack) ? ["wall"] : [])]);
    return [...new Set(lists.flat())].filter(
      (type) => !this.isDiff || lists.every((list) => list.includes(type)),
    );
  }

  /** Whether idle time can be left out. A diff must do so on both sides or on neither. */
  get knowsWaits() {
    const knows = (/** @type {Pack} */ { owners }) => owners.some(waitOf);
    return this.isDiff ? this.packs.every(knows) : this.packs.some(knows);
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
 * @typedef {{packs: Pack[], type: string, filters: Record<string, string>, span: Span | null,
 *   moments?: Map<string, number>}} Query With `moments`, only one reading of each host counts
 */

/**
 * Visits the samples that a query picks.
 * @param {Query} query
 * @param {(pack: Pack) => (sample: number) => void} visitorFor
 */
function eachSample({ packs, type, filters, span, moments }, visitorFor) {
  const [from, to] = span ?? [-Infinity, Infinity];
  const chosen = FILTERS.map(({ key }) => filters[key]);
  for (const pack of packs.filter((pack) => pack.span[0] < to && pack.span[1] >= from)) {
    const { event, owner, link, time } = pack.samples,
      isInTrace = linksPassing(pack, filters.trace),
      visit = visitorFor(pack);
    const isOfType = eventsOfType(pack, type);
    const passes = pack.owners.map(
      (owner) =>
        (filters.idle || filters.wait || waitOf(owner) !== "idle") &&
        chosen.every((value, filter) => !value || filterValuesOf(owner)[filter].includes(value)),
    );
    const momentOfOwner = moments && pack.owners.map((owner) => moments.get(hostOf(owner)));
    for (let sample = 0; sample < time.length; sample++) {
      if (momentOfOwner && momentOfOwner[owner[sample]] !== time[sample]) continue;
      if (isInTrace && !isInTrace[link[sample]]) continue;
      if (isOfType[event[sample]] && passes[owner[sample]] && time[sample] >= from && time[sample] < to)
        visit(sample);
    }
  }
}
