// A tree of calls, in typed arrays: it may have millions of nodes.

/** Node 0 is the root. A node comes after its parent, so one pass in either order serves most sums. */
class Tree {
  size = 1;
  parent = new Int32Array(1);
  /** The node's function; 0 for the root. */
  func = new Int32Array(1);
  /** Of the names on the node's path, so it is the same each time that the page is loaded. */
  hash = new Int32Array(1);
  /** 0 for none, as is `sibling`. */
  child = new Int32Array(1);
  sibling = new Int32Array(1);
  /** Nodes by their hash. */
  #slots = new Int32Array(2);
  #outermost = new Uint8Array(0);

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
    for (const column of /** @type {const} */ (["parent", "func", "hash", "child", "sibling"])) {
      const grown = new Int32Array(capacity);
      grown.set(this[column]);
      this[column] = grown;
    }
    const slots = (this.#slots = new Int32Array(2 ** Math.ceil(Math.log2(capacity * 1.4))));
    for (let node = 1; node < this.size; node++) {
      let slot = this.hash[node] & (slots.length - 1);
      while (slots[slot]) slot = (slot + 1) & (slots.length - 1);
      slots[slot] = node;
    }
  }

  /**
   * The child that runs a function, made if need be.
   * @param {number} parent
   * @param {number} func
   */
  descend(parent, func) {
    if (this.size === this.parent.length) this.reserve(1);
    const slots = this.#slots;
    let hash = Math.imul(this.hash[parent] + 0x7f4a7c15, 0x9e3779b1) ^ this.functions[func].hash;
    hash ^= hash >>> 15;
    let slot = hash & (slots.length - 1);
    for (let node; (node = slots[slot]); slot = (slot + 1) & (slots.length - 1)) {
      if (this.parent[node] === parent && this.func[node] === func) return node;
    }
    const node = (slots[slot] = this.size++);
    this.parent[node] = parent;
    this.func[node] = func;
    this.hash[node] = hash;
    this.sibling[node] = this.child[parent];
    this.child[parent] = node;
    return node;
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

  /**
   * A short name for the URL.
   * @param {number} node
   */
  idOf(node) {
    return node ? `${this.path(node).length - 1}.${(this.hash[node] >>> 0).toString(36)}` : "";
  }

  /**
   * The root if there is no such node.
   * @param {string} id
   */
  find(id) {
    const hash = parseInt(id.split(".")[1], 36) | 0;
    let node = id ? this.hash.indexOf(hash, 1) : -1;
    while (node > 0 && node < this.size && this.idOf(node) !== id) node = this.hash.indexOf(hash, node + 1);
    return node > 0 && node < this.size ? node : 0;
  }

  /** 1 for each node whose function is not also among its ancestors. Recursion counts once by this. */
  get outermost() {
    if (this.#outermost.length === this.size) return this.#outermost;
    const { parent, func, child, sibling } = this;
    const outermost = new Uint8Array(this.size), active = new Int32Array(this.functions.length);
    for (let node = child[0]; node; ) {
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
