// The tooltip that describes the frame under the pointer.

const TOOLTIP_LINES = 3;
const TOOLTIP_LETTERS = 600;

const tooltip = {
  box: byId("tooltip"),

  /** @param {Graph} graph @param {number} node @param {Graph} whole */
  describe(graph, node, whole) {
    const index = graph.tree.func[node],
      { name, kind, module } = graph.tree.functions[index];
    const rest = "… (Shift and a click show the whole name)";
    const clipped = name.length > TOOLTIP_LETTERS ? name.slice(0, TOOLTIP_LETTERS) + rest : name;
    const origin = node ? [KINDS[kind].label, baseName(module)].filter(Boolean).join(" · ") : "";
    const { func, outermost } = whole.tree;
    // A node in the graph of callers or callees stands for many nodes of the whole graph.
    const lines = whole
      .lines(
        graph === whole
          ? (other) => other === node
          : (other) => func[other] === index && outermost[other] > 0,
      )
      .filter(({ place }) => place.file);
    const lineElements = lines.slice(0, TOOLTIP_LINES).map(({ place, share }) => {
      const part = element("span", "faint", share < 1 - 1e-9 ? ` · ${formatShare(share)}` : "");
      return element("p", "", place.file + (place.line ? `:${place.line}` : ""), part);
    });
    this.box.replaceChildren(
      element("b", "", swatch(kindColour(kind)), clipped),
      element("p", "faint", origin),
      element("p", "faint", graph !== whole && lines.length ? "In all its calls:" : ""),
      ...lineElements,
      element("p", "faint", lines.length > TOOLTIP_LINES ? `and ${lines.length - TOOLTIP_LINES} more` : ""),
      element(
        "dl",
        "",
        ...figuresOf(graph, node).flatMap(([term, ...text]) => [
          element("dt", "", term),
          element("dd", "", ...text),
        ]),
      ),
    );
  },

  /**
   * Below and to the right of a point, where there is room.
   * @param {number} x
   * @param {number} y
   */
  showAt(x, y) {
    const { box } = this;
    box.hidden = false;
    const fitsBelow = y + 18 + box.offsetHeight < innerHeight;
    box.style.left = `${Math.max(4, Math.min(x + 14, innerWidth - box.offsetWidth - 8))}px`;
    box.style.top = `${Math.max(4, fitsBelow ? y + 18 : y - box.offsetHeight - 18)}px`;
  },

  hide() {
    this.box.hidden = true;
  },
};

/** @param {Graph} graph @param {number} node @returns {(string | Node)[][]} */
function figuresOf(graph, node) {
  /** @param {number} side @param {keyof Weights} measure */
  const figure = (side, measure) => {
    const value = graph.weights[side][measure][node],
      { sum, unit } = graph.sides[side];
    return `${formatShare(value / sum)} · ${formatValue(value, unit)}`;
  };
  if (graph.isComparison) {
    const change = changeElement(graph.change(node), graph);
    return [
      ["Before", figure(1, "total")],
      ["After", figure(0, "total")],
      ["Change", change, graph.showsGrowth ? "" : graph.comparesAmounts ? "% of the earlier total" : " points"],
    ];
  }
  return [["Total", figure(0, "total")], ...(graph.shape === "callers" ? [] : [["Self", figure(0, "self")]])];
}
