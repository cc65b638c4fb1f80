// The table of functions, and the callers and callees of one of them.

const ROWS_AT_A_TIME = 100;
const NEIGHBOURS = 50;

/**
 * @typedef {{id: string, label: string, value: (func: number) => number, cell: (value: number) => (Node | string)[]}} Column
 */

/** @param {Graph} graph @param {Weights[]} totals @returns {Column[]} The first is the default order */
function columnsOf(graph, totals) {
  const { sides, isComparison } = graph;
  /** @param {number} side @param {keyof Weights} measure */
  const shareOf = (side, measure) => (/** @type {number} */ func) =>
    totals[side][measure][func] / sides[side].whole;
  return /** @type {const} */ ([
    ["self", "Self"],
    ["total", "Total"],
  ]).map(([id, label]) => {
    if (!isComparison) {
      /** @param {number} share */
      const cell = (share) => [
        element("span", "faint", formatValue(share * sides[0].sum, sides[0].unit)),
        element("span", "share", formatShare(share)),
      ];
      return { id, label, value: shareOf(0, id), cell };
    }
    const [after, before] = [shareOf(0, id), shareOf(1, id)];
    /** @param {number} change */
    const cell = (change) => [element("span", "share", changeElement(change, graph))];
    return { id, label: `${label} change`, value: (func) => after(func) - before(func), cell };
  });
}

/**
 * One side's value in a comparison: a share of that side or, for a level, an amount.
 * @param {Graph} graph
 * @param {number} side
 * @param {number} value
 */
function formatCompared({ showsGrowth, sides }, side, value) {
  return showsGrowth ? formatValue(value, sides[side].unit) : formatShare(value / sides[side].sum);
}

class FunctionTable {
  #limit = ROWS_AT_A_TIME;
  /** The order and the search of the rows. When they change, the table starts at its top. */
  #choices = "";
  /** @type {Func[]} */
  #listed = [];

  /** @param {(change: Partial<View>) => void} choose */
  constructor(choose) {
    this.choose = choose;
    byId("close-detail").onclick = () => this.#chooseFunction("");
  }

  /**
   * A zoom into one function's callers or callees means nothing for another's.
   * @param {string} key
   */
  #chooseFunction(key) {
    this.choose({ function: key, ...(viewFromUrl().graph && { zoom: "" }), ...(!key && { graph: "" }) });
  }

  /**
   * @param {Graph} graph
   * @param {Weights[]} totals
   * @param {Search | null} search
   * @param {string} sort
   * @param {number} chosen
   */
  show(graph, totals, search, sort, chosen) {
    const { functions } = graph.tree,
      columns = columnsOf(graph, totals);
    const choices = `${sort}\n${search?.text}`;
    if (choices !== this.#choices) {
      [this.#choices, this.#limit] = [choices, ROWS_AT_A_TIME];
      byId("table-box").scrollTop = 0;
    }
    const isReversed = sort.startsWith("-"),
      id = sort.slice(+isReversed);
    const column = id === "name" ? undefined : (columns.find((column) => column.id === id) ?? columns[0]);
    const listed = [...functions.keys()].filter((func) => {
      return (
        functions[func].kind !== PROCESS &&
        totals.some(({ total }) => total[func]) &&
        (search?.matches[func] ?? true)
      );
    });
    const keys = Float64Array.from(functions.keys(), column?.value ?? (() => 0));
    listed.sort(
      (a, b) => keys[b] - keys[a] || (column ? a - b : functions[a].name < functions[b].name ? -1 : 1),
    );
    if (isReversed) listed.reverse();
    this.#listed = listed.map((func) => functions[func]);
    byId("no-rows").hidden = !!listed.length;

    const headings = [{ id: "name", label: "Function" }, ...columns].map(({ id, label }) => {
      const button = element("button", "", label),
        isSorted = id === (column?.id ?? "name");
      button.id = `sort-${id}`;
      button.onclick = () => this.choose({ sort: isSorted && !isReversed ? `-${id}` : id });
      const heading = element("th", "", button);
      if (isSorted) heading.setAttribute("aria-sort", isReversed === !column ? "descending" : "ascending");
      return heading;
    });
    // The row that has the focus stays, even if it has fallen past the limit.
    const isShown = (/** @type {number} */ func, /** @type {number} */ index) =>
      index < this.#limit || document.activeElement?.id === `function-${functions[func].key}`;
    const rows = listed.filter(isShown).map((func) => {
      const cells = columns.map(({ value, cell }) => element("td", "", ...cell(value(func))));
      if (graph.isComparison) {
        cells.forEach((cell, index) => {
          const measure = index ? "total" : "self";
          const [after, before] = totals.map((weights, side) => formatCompared(graph, side, weights[measure][func]));
          cell.prepend(element("span", "faint", after));
          cell.title = `${before} before, ${after} after`;
        });
      }
      const row = element("tr", "", nameElement("td", functions[func]), ...cells);
      row.id = `function-${functions[func].key}`;
      row.setAttribute("aria-current", String(func === chosen));
      return this.#link(row, func === chosen ? "" : functions[func].key);
    });
    const table = /** @type {HTMLTableElement} */ (byId("functions"));
    refill(/** @type {HTMLElement} */ (table.tHead), [element("tr", "", ...headings)]);
    refill(table.tBodies[0], rows);

    const more = byId("more");
    more.hidden = listed.length <= this.#limit;
    more.textContent = `Show more of ${formatCount(listed.length)} functions`;
    more.onclick = () => {
      this.#limit += ROWS_AT_A_TIME;
      this.show(graph, totals, search, sort, chosen);
    };
  }

  /** @param {{callers: Graph, callees: Graph} | null} around */
  showNeighbours(around) {
    byId("detail").hidden = !around;
    if (!around) return;
    const { functions, func } = around.callees.tree,
      chosen = functions[func[1]];
    byId("detail-name").replaceChildren(nameElement("span", chosen));
    byId("detail-place").textContent = [KINDS[chosen.kind].label, chosen.file || chosen.module]
      .filter(Boolean)
      .join(" · ");
    for (const graph of [around.callers, around.callees]) {
      const items = graph
        .children(1)
        .slice(0, NEIGHBOURS)
        .map((node) => {
          const neighbour = functions[graph.tree.func[node]],
            value = graph.weights[0].total[node];
          const figures = graph.isComparison
            ? [
                element("span", "faint", formatCompared(graph, 0, value)),
                element("span", "share", changeElement(graph.change(node), graph)),
              ]
            : [
                element("span", "faint", formatValue(value, graph.sides[0].unit)),
                element("span", "share", formatShare(graph.share(0, node))),
              ];
          const item = element("li", "", nameElement("span", neighbour), ...figures);
          item.id = `${graph.shape}-${neighbour.key}`;
          return this.#link(item, neighbour.key);
        });
      refill(byId(graph.shape), items.length ? items : [element("li", "faint", "None")]);
    }
  }

  /**
   * Shows the callers of the function that has this name, or else of the first in the table.
   * @param {string} name
   */
  goToCallers(name) {
    const found = this.#listed.find((func) => func.name === name) ?? this.#listed[0];
    if (!found) return;
    this.choose({ function: found.key, graph: "callers", zoom: "" });
    focusFirstIn(byId("callers")) || byId("scroller").focus();
  }

  /** @param {HTMLElement} item @param {string} key */
  #link(item, key) {
    item.tabIndex = 0;
    item.onclick = () => this.#chooseFunction(key);
    item.onkeydown = (event) => {
      const next =
        event.key === "ArrowDown" ? item.nextSibling : event.key === "ArrowUp" && item.previousSibling;
      if (next instanceof HTMLElement) next.focus();
      else if (event.key === "Enter") item.click();
      else return;
      event.preventDefault();
    };
    return item;
  }
}

/** @param {"td" | "span"} tag @param {Func} func */
function nameElement(tag, { name, kind, file }) {
  const made = element(tag, "name", swatch(kindColour(kind)), name);
  made.title = file ? `${name}\n${file}` : name;
  return made;
}
