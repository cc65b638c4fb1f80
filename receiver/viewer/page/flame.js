// The flame graph, root at the top. Only frames of a pixel or so are laid out, and only the rows in
// sight are painted, so the time that it takes does not grow with the profile.

const ROW_HEIGHT = 20;
const NARROWEST_FRAME = 0.75;
const NARROWEST_LABEL = 26;

/**
 * `node` is -1 for the callees that are too narrow to draw, together.
 * @typedef {{node: number, x: number, width: number, row: number}} Box
 * @typedef {{graph: Graph, whole: Graph, zoom: number, search: Search | null, chosen: number}} Scene
 */

class Flame {
  /** @type {Box[][]} */
  rows = [];
  /** @type {Scene | undefined} */
  scene;
  /**
   * Under the pointer, or reached by the keys.
   * @type {Box | undefined}
   */
  #current;
  #largestChange = 0;
  #scroller = byId("scroller");
  #canvas = byId("flame");

  /** @param {(change: Partial<View>) => void} choose */
  constructor(choose) {
    this.choose = choose;
    const canvas = this.#canvas;
    canvas.onpointermove = (event) => this.#point(this.#boxAt(event), event.clientX, event.clientY);
    canvas.onpointerleave = this.#scroller.onblur = () => this.#point(undefined, 0, 0);
    canvas.onclick = (event) => this.#activate(this.#boxAt(event), event.shiftKey);
    this.#scroller.onscroll = () => this.#paint();
    this.#scroller.onkeydown = (event) => this.#press(event);
    new ResizeObserver(() => this.scene && this.show(this.scene)).observe(this.#scroller);
  }

  /** @param {Scene} scene */
  show(scene) {
    const old = this.scene,
      scroller = this.#scroller;
    // A live profile may bring a new tree, in which the same frames have other numbers.
    const successorOf = (/** @type {number | undefined} */ node) => {
      if (!old || node === undefined || old.graph.shape !== scene.graph.shape) return undefined;
      return old.graph.tree === scene.graph.tree ? node : scene.graph.tree.find(old.graph.tree.idOf(node));
    };
    const current = successorOf(this.#current?.node),
      isSameZoom = successorOf(old?.zoom) === scene.zoom;
    this.scene = scene;
    const zoomRow = this.#layOut(scene, scroller.clientWidth);
    byId("extent").style.height = `${Math.max(this.rows.length * ROW_HEIGHT, scroller.clientHeight)}px`;
    const rowsInSight = Math.floor(scroller.clientHeight / ROW_HEIGHT);
    if (!isSameZoom) scroller.scrollTop = zoomRow > rowsInSight / 3 ? (zoomRow - 2) * ROW_HEIGHT : 0;
    this.#current = this.rows.flat().find((box) => box.node === current);
    // Also if it is hidden, since a move within the frame shows it again as it is.
    if (this.#current) tooltip.describe(scene.graph, this.#current.node, scene.whole);
    if (!this.#current || !isSameZoom) tooltip.hide();
    this.#paint();
  }

  /**
   * Returns the row of the frame that is zoomed in on.
   * @param {Scene} scene
   * @param {number} fullWidth
   */
  #layOut({ graph, zoom }, fullWidth) {
    const path = graph.tree.path(zoom).slice(graph.shape === "all" ? 0 : 1);
    const scale = fullWidth / graph.width[zoom];
    this.rows = path.map((node, row) => [{ node, x: 0, width: fullWidth, row }]);
    this.#largestChange = 0;
    for (let row = path.length; ; row++) {
      const boxes = [];
      for (const parent of this.rows[row - 1].filter((box) => box.node >= 0)) {
        if (graph.isComparison)
          this.#largestChange = Math.max(this.#largestChange, Math.abs(graph.change(parent.node)));
        let x = parent.x;
        for (const node of graph.children(parent.node, NARROWEST_FRAME / scale)) {
          boxes.push({ node, x, width: graph.width[node] * scale, row });
          x += graph.width[node] * scale;
        }
        const rest = parent.x + parent.width - graph.ownWidth(parent.node) * scale - x;
        if (rest >= NARROWEST_FRAME) boxes.push({ node: -1, x, width: rest, row });
      }
      if (!boxes.length) return path.length - 1;
      this.rows.push(boxes);
    }
  }

  /** @param {Scene} scene @param {number} node */
  #colour({ graph, search }, node) {
    const index = graph.tree.func[node];
    if (node < 0 || (search && !search.matches[index])) return mutedColour();
    // The scale has a minimum, so that the noise between two similar profiles is not drawn in full colour.
    if (graph.isComparison) return changeColour(graph.change(node) / Math.max(this.#largestChange, 0.05));
    const { kind, hash } = graph.tree.functions[index];
    return kindColour(kind, hash);
  }

  #paint() {
    const scene = this.scene,
      { clientWidth, clientHeight, scrollTop } = this.#scroller;
    if (!scene) return;
    this.#canvas.style.height = `${clientHeight}px`;
    const context = freshContext(this.#canvas, clientWidth, clientHeight, 12);
    const [text, faint, accent] = ["--text", "--faint", "--accent"].map(themeColour);
    const { graph, zoom, search, chosen } = scene,
      { func, functions } = graph.tree;
    const first = Math.floor(scrollTop / ROW_HEIGHT);
    for (const box of this.rows.slice(first, first + clientHeight / ROW_HEIGHT + 2).flat()) {
      const { node, x } = box,
        y = box.row * ROW_HEIGHT - scrollTop;
      const width = box.width > 3 ? box.width - 1 : box.width * 0.8;
      context.globalAlpha = node >= 0 && node < zoom ? 0.55 : 1;
      context.fillStyle = this.#colour(scene, node);
      context.beginPath();
      context.roundRect(x, y, width, ROW_HEIGHT - 1, width > 6 ? 2.5 : 0);
      context.fill();
      context.globalAlpha = 1;
      if (box === this.#current || (chosen && func[node] === chosen)) {
        context.strokeStyle = box === this.#current ? text : accent;
        context.lineWidth = 1.5;
        context.strokeRect(x + 0.75, y + 0.75, Math.max(0, width - 1.5), ROW_HEIGHT - 2.5);
      }
      if (width < NARROWEST_LABEL) continue;
      context.fillStyle = node < 0 || (search && !search.matches[func[node]]) ? faint : text;
      const label = node < 0 ? "narrower frames" : functions[func[node]].name;
      context.fillText(fitText(context, label, width - 8), x + 4, y + ROW_HEIGHT / 2);
    }
  }

  /** @param {MouseEvent} event */
  #boxAt({ offsetX, offsetY }) {
    const row = this.rows[Math.floor((offsetY + this.#scroller.scrollTop) / ROW_HEIGHT)];
    return row?.find((box) => box.node >= 0 && offsetX >= box.x && offsetX < box.x + box.width);
  }

  /** @param {Box | undefined} box @param {number} x @param {number} y */
  #point(box, x, y) {
    if (box !== this.#current && this.scene) {
      this.#current = box;
      this.#canvas.style.cursor = box ? "pointer" : "";
      if (box) tooltip.describe(this.scene.graph, box.node, this.scene.whole);
      this.#paint();
    }
    if (box) tooltip.showAt(x, y);
    else tooltip.hide();
  }

  /** @param {Box | undefined} box @param {boolean} wantsFunction */
  #activate(box, wantsFunction) {
    if (!box || !this.scene) return;
    const { tree, shape } = this.scene.graph;
    if (!wantsFunction) this.choose({ zoom: box.row ? tree.idOf(box.node) : "" });
    else
      this.choose({
        function: tree.functions[tree.func[box.node]].key,
        ...(shape !== "all" && { zoom: "" }),
      });
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (!this.scene || event.ctrlKey || event.metaKey || event.altKey) return;
    const { graph, zoom } = this.scene,
      { parent } = graph.tree;
    const from = this.#current ?? this.rows.flat().find((box) => box.node === zoom);
    if (!from) return;
    const frames = (/** @type {number} */ row) => (this.rows[row] ?? []).filter((box) => box.node >= 0);
    const neighbours = frames(from.row);
    const moves = new Map([
      ["ArrowUp", frames(from.row - 1).find((box) => box.node === parent[from.node])],
      ["ArrowDown", frames(from.row + 1).find((box) => parent[box.node] === from.node)],
      ["ArrowLeft", neighbours[neighbours.indexOf(from) - 1]],
      ["ArrowRight", neighbours[neighbours.indexOf(from) + 1]],
    ]);
    if (moves.has(event.key)) this.#reach(moves.get(event.key) ?? from);
    else if (event.key === "Enter" || event.key === "f") this.#activate(from, event.key === "f");
    else return;
    event.preventDefault();
  }

  /** @param {Box} box */
  #reach(box) {
    const scroller = this.#scroller,
      y = box.row * ROW_HEIGHT,
      { left, top } = scroller.getBoundingClientRect();
    scroller.scrollTop = Math.min(y, Math.max(scroller.scrollTop, y + ROW_HEIGHT - scroller.clientHeight));
    this.#point(box, left + box.x, top + y - scroller.scrollTop + ROW_HEIGHT / 2);
  }
}

/**
 * Truncates a text to a width.
 * @param {CanvasRenderingContext2D} context
 * @param {string} text
 * @param {number} width
 */
function fitText(context, text, width) {
  // No letter is narrower than two pixels.
  for (let length = Math.min(text.length, Math.floor(width / 2)); length > 0;) {
    const shown = length < text.length ? `${text.slice(0, length)}…` : text,
      measured = context.measureText(shown).width;
    if (measured <= width) return shown;
    length = Math.min(length - 1, Math.floor((length * width) / measured));
  }
  return "";
}
