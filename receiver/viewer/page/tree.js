// A tree of calls, in typed arrays: it may have millions of nodes.

/** Up to this many children are searched one by one, which is far kinder to the cache than hashing. */
const FEW_CHILDREN = 12;

/** Node 0 is the root. A node comes after its parent, so one pass in either order serves most sums. */
class Tree {
  size = 1;
  parent = new Int32Array(1);
  /** The node's function; 0 for the root. */
  func = new Int32Array(1);
  /** 0 for none, as is `sibling`. */
  child = new Int32Array(1);
  sibling = new Int32Array(1);
  /**
   * For each node that has many children, those by their function.
   * @type {Map<number, Map<number, number>>}
   */
  #indices = new Map();
  #outermost = new Uint8Array(0);
  /** The last id that was made or sought. */
  #known = { id: "", node: 0 };

  /** @param {Func[]} functions */
  constructor(functions) {
    this.functions = functions;
  }

  /**
   * Makes room for this many more nodes.
   * @param {number} count
   */
  reserve(count) {
    if (this.size + count <= this.parent.length) return;
    const capacity = Math.max(this.size + count, this.parent.length * 2);
    for (const column of /** @type {const} */ (["parent", "func", "child", "sibling"])) {
      const grown = new Int32Array(capacity);
      grown.set(this[column]);
      this[column] = grown;
    }
  }

  /**
   * The child that runs a function, made if need be.
   * @param {number} parent
   * @param {number} func
   */
  descend(parent, func) {
    let child = this.child[parent];
    for (let seen = 0; child && seen < FEW_CHILDREN; seen++, child = this.sibling[child]) {
      if (this.func[child] === func) return child;
    }
    if (!child) return this.#add(parent, func);
    const index = this.#indexOf(parent);
    if (!index.has(func)) index.set(func, this.#add(parent, func));
    return index.get(func) ?? 0;
  }

  /** @param {number} parent @param {number} func */
  #add(parent, func) {
    if (this.size === this.parent.length) this.reserve(1);
    const node = this.size++;
    this.parent[node] = parent;
    this.func[node] = func;
    this.sibling[node] = this.child[parent];
    return (this.child[parent] = node);
  }

  /** @param {number} parent */
  #indexOf(parent) {
    let index = this.#indices.get(parent);
    if (!index) {
      this.#indices.set(parent, (index = new Map()));
      for (let child = this.child[parent]; child; child = this.sibling[child])
        index.set(this.func[child], child);
    }
    return index;
  }

  /**
   * From the root to the node.
   * @param {number} node
   */
  path(node) {
    const path = [node];
    while (node) path.push((node = this.parent[node]));
    return path.reverse();
  }

  /** @param {number} parentHash @param {number} node */
  #hashOf(parentHash, node) {
    const hash = Math.imul(parentHash + 0x7f4a7c15, 0x9e3779b1) ^ this.functions[this.func[node]].hash;
    return (hash ^ (hash >>> 15)) >>> 0;
  }

  /**
   * A short name for the URL: the depth, and a hash of the names on the way. It outlives the node's number.
   * @param {number} node
   */
  idOf(node) {
    const path = this.path(node).slice(1),
      hash = path.reduce((hash, step) => this.#hashOf(hash, step), 0);
    this.#known = { id: node ? `${path.length}.${hash.toString(36)}` : "", node };
    return this.#known.id;
  }

  /**
   * The root if there is no such node.
   * @param {string} id
   */
  find(id) {
    if (!id || id === this.#known.id) return id ? this.#known.node : 0;
    const wanted = parseInt(id.split(".")[1], 36),
      hashes = new Uint32Array(this.size);
    for (let node = 1; node < this.size; node++) {
      hashes[node] = this.#hashOf(hashes[this.parent[node]], node);
      if (hashes[node] === wanted && this.idOf(node) === id) return node;
    }
    return 0;
  }

  /** 1 for each node whose function is not also among its ancestors. This makes recursion count once. */
  get outermost() {
    if (this.#outermost.length === this.size) return this.#outermost;
    const { parent, func, child, sibling } = this;
    const outermost = new Uint8Array(this.size),
      active = new Int32Array(this.functions.length);
    for (let node = child[0]; node;) {
      if (active[func[node]]++ === 0) outermost[node] = 1;
      let next = child[node];
      for (; !next && node; node = parent[node]) {
        active[func[node]]--;
        next = sibling[node];
      }
      node = next;
    }
    return (this.#outermost = outermost);
  }
}

/**
 * Each entry's value with those of all its descendants.
 * @param {Float64Array} own
 * @param {Int32Array} parent
 */
function accumulate(own, parent) {
  const total = own.slice();
  for (let index = total.length - 1; index > 0; index--) total[parent[index]] += total[index];
  return total;
}
