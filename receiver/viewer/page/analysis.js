// The sums behind the graphs and the tables.

/**
 * A value for each node or function, without and with its callees.
 * @typedef {{self: Float64Array, total: Float64Array}} Weights
 * The samples that one query picked. Shares are parts of `whole`: the side's own sum or, where amounts are
 * compared, the baseline's.
 * @typedef {{query: Query, sum: number, whole: number, count: number, unit: string}} Side
 */

/** A tree with the totals of the samples that are shown and, in a comparison, those of the baseline. */
class Graph {
  /** @type {{search: string, covered: Float64Array} | undefined} */
  #search;
  /** @type {Map<Pack, Float64Array> | undefined} */
  #siteTotals;

  /**
   * @param {Tree} tree
   * @param {Side[]} sides The baseline is second
   * @param {Float64Array[]} selves For each side
   * @param {"all" | "callers" | "callees"} shape
   */
  constructor(tree, sides, selves, shape) {
    this.tree = tree;
    this.sides = sides;
    this.shape = shape;
    /** @type {Weights[]} */
    this.weights = selves.map((self) => ({ self, total: accumulate(self, tree.parent) }));
    this.isComparison = sides.length > 1;
    this.comparesAmounts = sides.some(({ sum, whole }) => sum !== whole);
    /** Whether a change is given in bytes or objects. */
    this.showsGrowth = this.isComparison && LEVELS.has(sides[0].query.type) && sides[0].whole === sides[1].whole;
    const [shown, baseline] = this.weights;
    /** In a comparison it adds both shares, so that what has vanished can be seen too. */
    this.width = baseline
      ? shown.total.map((_, node) => this.share(0, node) + this.share(1, node))
      : shown.total;
  }

  /** @param {Dataset} dataset @param {Query[]} queries */
  static of({ tree, isDiff, comparesAmounts }, queries) {
    const selves = queries.map(() => new Float64Array(tree.size));
    const sides = queries.map(atLastReading).map((query, index) => {
      const self = selves[index];
      const unit = query.packs.map((pack) => pack.events[eventsOfType(pack, query.type).indexOf(true)]).find(Boolean)?.unit;
      const side = { query, sum: 0, whole: 0, count: 0, unit: unit ?? "count" };
      eachSample(query, ({ sites, samples }) => (sample) => {
        self[sites.leaf[samples.site[sample]]] += samples.value[sample];
        side.sum += samples.value[sample];
        side.count++;
      });
      return side;
    });
    const isGrowth = !isDiff && sides.length > 1 && LEVELS.has(queries[0].type);
    for (const side of sides) side.whole = (comparesAmounts || isGrowth ? sides[1] : side).sum || side.sum;
    return new Graph(tree, sides, selves, "all");
  }

  /** @param {number} side @param {number} node */
  share(side, node) {
    return this.weights[side].total[node] / (this.sides[side].whole || 1);
  }

  /** @param {number} node */
  change(node) {
    return this.share(0, node) - this.share(1, node);
  }

  /**
   * The part of a node's width that no child covers.
   * @param {number} node
   */
  ownWidth(node) {
    if (!this.isComparison) return this.weights[0].self[node];
    return this.weights.reduce((width, { self }, side) => width + self[node] / this.sides[side].whole, 0);
  }

  /**
   * The widest first.
   * @param {number} node
   * @param {number} [leastWidth]
   */
  children(node, leastWidth = 0) {
    const { width, tree } = this,
      children = [];
    for (let child = tree.child[node]; child; child = tree.sibling[child]) {
      if (width[child] > leastWidth) children.push(child);
    }
    return children.sort((a, b) => width[b] - width[a] || a - b);
  }

  /**
   * For each side.
   * @returns {Weights[]}
   */
  byFunction() {
    const { size, func, outermost, functions } = this.tree;
    return this.weights.map((weights) => {
      const self = new Float64Array(functions.length),
        total = new Float64Array(functions.length);
      for (let node = 1; node < size; node++) {
        self[func[node]] += weights.self[node];
        if (outermost[node]) total[func[node]] += weights.total[node];
      }
      return { self, total };
    });
  }

  /**
   * For each side, the share of the stacks that hold a match. One that holds several counts once.
   * @param {Search} search
   */
  matchedShares({ text, matches }) {
    if (this.#search?.search !== text) {
      const { size, func, parent } = this.tree;
      const isUnderMatch = new Uint8Array(size),
        covered = new Float64Array(this.sides.length);
      for (let node = 1; node < size; node++) {
        isUnderMatch[node] = isUnderMatch[parent[node]] | matches[func[node]];
        if (isUnderMatch[node] > isUnderMatch[parent[node]]) {
          for (let side = 0; side < covered.length; side++) covered[side] += this.share(side, node);
        }
      }
      this.#search = { search: text, covered };
    }
    return this.#search.covered;
  }

  /**
   * All calls of one function as one tree, which has that function under its root.
   * @param {number} target
   * @param {"callers" | "callees"} shape
   */
  around(target, shape) {
    const { size, func, parent, outermost, functions } = this.tree;
    const tree = new Tree(functions),
      top = tree.descend(0, target),
      copies = new Int32Array(size);
    for (let node = 1; node < size; node++) {
      if (!this.width[node]) continue;
      if (func[node] === target && outermost[node]) {
        copies[node] = top;
        if (shape === "callees") continue;
        for (let up = parent[node]; up; up = parent[up]) copies[node] = tree.descend(copies[node], func[up]);
      } else if (shape === "callees" && copies[parent[node]]) {
        copies[node] = tree.descend(copies[parent[node]], func[node]);
      }
    }
    const selves = this.weights.map((weights) => {
      const self = new Float64Array(tree.size),
        source = shape === "callees" ? weights.self : weights.total;
      for (let node = 1; node < size; node++) if (copies[node]) self[copies[node]] += source[node];
      return self;
    });
    return new Graph(tree, this.sides, selves, shape);
  }

  /**
   * The lines that some nodes of the whole graph were at, the hottest first, each with its share.
   * @param {(node: number) => boolean} isWanted
   */
  lines(isWanted) {
    /** @type {Map<string, {place: Place, share: number}>} */
    const lines = new Map();
    let sum = 0;
    for (const [{ sites, places }, totals] of (this.#siteTotals ??= this.#weighSites())) {
      for (let site = 1; site < totals.length; site++) {
        if (!totals[site] || !isWanted(sites.node[site])) continue;
        const place = places[sites.place[site]],
          key = `${place.line}:${place.file}`;
        lines.set(key, { place, share: (lines.get(key)?.share ?? 0) + totals[site] });
        sum += totals[site];
      }
    }
    return [...lines.values()]
      .map(({ place, share }) => ({ place, share: share / sum }))
      .sort((a, b) => b.share - a.share);
  }

  #weighSites() {
    /** @type {Map<Pack, Float64Array>} */
    const own = new Map();
    eachSample(this.sides[0].query, (pack) => {
      const values = new Float64Array(pack.sites.node.length);
      own.set(pack, values);
      return (sample) => (values[pack.samples.site[sample]] += pack.samples.value[sample]);
    });
    return new Map([...own].map(([pack, values]) => [pack, accumulate(values, pack.sites.parent)]));
  }
}

/** @typedef {{text: string, matches: Uint8Array, isValid: boolean}} Search */

/**
 * Plain text in any case, or a regular expression between slashes.
 * @param {Func[]} functions
 * @param {string} text
 * @returns {Search | null}
 */
function searchFor(functions, text) {
  if (!text) return null;
  const [, source, flags] = /^\/(.+)\/(i?)$/.exec(text) ?? [
    "",
    text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"),
    "i",
  ];
  try {
    const pattern = new RegExp(source, flags);
    return {
      text,
      isValid: true,
      matches: Uint8Array.from(functions, ({ name }, index) => +(index > 0 && pattern.test(name))),
    };
  } catch {
    return { text, isValid: false, matches: new Uint8Array(functions.length) };
  }
}
