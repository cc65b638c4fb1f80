// Joins the parts: a view and a dataset go in, and each part is redone only if what it shows has changed.

/**
 * Keeps a function's last result for as long as its arguments stay the same.
 * @template {unknown[]} Arguments
 * @template Result
 * @param {(...values: Arguments) => Result} compute
 * @returns {(...values: Arguments) => Result}
 */
function remembered(compute) {
  /** @type {{values: Arguments, result: Result} | undefined} */
  let last;
  return (...values) => {
    if (!last || last.values.some((value, index) => value !== values[index]))
      last = { values, result: compute(...values) };
    return last.result;
  };
}

class App {
  view = viewFromUrl();
  /**
   * A new object whenever the profiles change.
   * @type {{dataset: Dataset} | undefined}
   */
  #data;
  #isLive = byId("stacktap-data").dataset.mode === "live";
  #search = /** @type {HTMLInputElement} */ (byId("search"));
  /** The field that is being typed in. One step back undoes all of that, not a letter of it. */
  #editedField = "";
  /** Whether a live profile, and not the reader, is the cause of the present drawing. */
  #isUpdate = false;
  #liveSource = new LiveSource();
  #periods = this.#isLive ? new PeriodChooser((change) => this.choose(change)) : null;
  #reading = new AbortController();
  /** Each makes the reader's next step ask for the period again. */
  #failedReads = 0;
  flame = new Flame((change) => this.choose(change));
  #timeline = new Timeline((change) => this.choose(change));
  #table = new FunctionTable((change) => this.choose(change));

  #query = remembered((/** @type {{dataset: Dataset}} */ { dataset }, /** @type {string} */ choices) => {
    /** @type {[string, Record<string, string>]} */
    const [wanted, filters] = JSON.parse(choices),
      { types, packs } = dataset;
    if (!dataset.knowsWaits) filters.idle = "shown";
    return { packs, type: types.includes(wanted) ? wanted : (types[0] ?? ""), filters, span: null };
  });

  #analysis = remembered(
    (/** @type {Dataset} */ dataset, /** @type {Query} */ query, /** @type {string} */ spans) => {
      /** @type {(Span | null)[]} */
      const [range, baseline] = JSON.parse(spans);
      const queries = dataset.isDiff
        ? [1, 0].map((side) => ({ ...query, packs: [dataset.packs[side]] }))
        : [range, ...(baseline ? [baseline] : [])].map((span) => ({ ...query, span }));
      const whole = Graph.of(dataset, queries);
      showHeading(dataset, whole, dataset === this.#liveSource.dataset);
      showFilters(dataset, { ...query, span: range }, this.#isUpdate);
      byId("download").onclick = () =>
        downloadPprof(whole.sides[0], range ?? (dataset.isDiff ? dataset.packs[1] : dataset).span);
      return whole;
    },
  );

  #openPeriod = remembered((/** @type {string} */ choice, /** @type {number} */ _failedReads) => {
    /** @type {Span | null} */
    const period = JSON.parse(choice);
    this.#periods?.show(period);
    this.#liveSource.isSuspended = !!period;
    this.#reading.abort();
    this.#data = period ? undefined : { dataset: this.#liveSource.dataset };
    if (!period) return;
    const { signal } = (this.#reading = new AbortController());
    byId("time").hidden = true;
    byId("summary").textContent = "";
    showEmpty("Reading the history…", "");
    datasetOfHistory(period, signal, this.view.frames).then(
      (dataset) => signal.aborted || this.#show(dataset),
      (error) => {
        if (signal.aborted) return;
        this.#failedReads++;
        showEmpty("The history cannot be read", error.message);
      },
    );
  });

  #totals = remembered((/** @type {Graph} */ whole) => whole.byFunction());

  #matches = remembered((/** @type {Graph} */ whole, /** @type {string} */ text) =>
    searchFor(whole.tree.functions, text),
  );

  #around = remembered((/** @type {Graph} */ whole, /** @type {number} */ func) => {
    return func ? { callers: whole.around(func, "callers"), callees: whole.around(func, "callees") } : null;
  });

  #showFunctions = remembered(
    /**
     * @param {Graph} whole
     * @param {Search | null} search
     * @param {string} sort
     * @param {number} chosen
     * @param {boolean} _isDark
     */
    (whole, search, sort, chosen, _isDark) => {
      const totals = this.#totals(whole);
      showLegend(whole, totals);
      this.#table.show(whole, totals, search, sort, chosen);
      this.#table.showNeighbours(this.#around(whole, chosen));
    },
  );

  async start() {
    followTheme(() => this.#render());
    createFilters((change) => this.choose(change));
    createTraceFilter((change, field) => this.choose(change, field));
    this.#listen();
    if (this.#isLive) {
      this.#render();
      return this.#liveSource.follow((dataset) => this.view.period || this.#show(dataset, true));
    }
    // The graph of a large profile is on the screen before the table's sums are begun.
    document.body.ariaBusy = "true";
    this.#show(await embeddedDataset(this.view.frames));
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    document.body.ariaBusy = null;
    this.#render();
  }

  /** @param {Dataset} dataset */
  #show(dataset, isUpdate = false) {
    this.#data = { dataset };
    this.#render(isUpdate);
  }

  /** @param {Partial<View>} change @param {string} [field] The one that the change was typed in */
  choose(change, field = "") {
    this.view = { ...this.view, ...change };
    viewToUrl(this.view, !field || field !== this.#editedField);
    this.#editedField = field;
    this.#render();
  }

  #render(isUpdate = false) {
    this.#isUpdate = isUpdate;
    if (this.#isLive) this.#openPeriod(JSON.stringify(this.view.period), this.#failedReads);
    if (!this.#data) return;
    if (this.#data.dataset.frames !== this.view.frames) {
      this.#data.dataset.showFrames(this.view.frames);
      this.#data = { ...this.#data };
    }
    const { view } = this,
      { dataset } = this.#data,
      { hasTimes } = dataset;
    const query = this.#query(this.#data, JSON.stringify([view.type, view.filters]));
    const whole = this.#analysis(
      dataset,
      query,
      JSON.stringify(hasTimes ? [view.range, view.baseline] : [null, null]),
    );
    const search = this.#matches(whole, view.search);
    if (this.#search.value !== view.search) this.#search.value = view.search;
    showMatches(whole, search);
    byId("reset").hidden = !location.hash;
    byId("time").hidden = !hasTimes;
    byId("open-range").hidden = dataset.stride === 1 || !view.range || !!view.baseline;
    if (hasTimes) this.#timeline.show(query, dataset.span, view);
    if (whole.sides.some((side) => !side.sum))
      return explainEmptiness(dataset, view, this.#isLive && !view.period, whole.sides);
    showEmpty("", "");

    const named = dataset.functionsByKey.get(view.function) ?? 0;
    const chosen = named && this.#totals(whole).some(({ total }) => total[named]) ? named : 0;
    if (!document.body.ariaBusy) this.#showFunctions(whole, search, view.sort, chosen, isDark());
    const around = this.#around(whole, chosen);
    const graph =
      around && (view.graph === "callers" || view.graph === "callees") ? around[view.graph] : whole;
    const top = graph === whole ? 0 : 1,
      found = graph.tree.find(view.zoom);
    const zoom = found && graph.width[found] ? found : top;
    for (const shape of ["all", "callers", "callees"]) {
      const button = /** @type {HTMLButtonElement} */ (byId(`show-${shape}`));
      setPressed(button.id, graph.shape === shape);
      button.disabled = shape !== "all" && !chosen;
      button.title = button.disabled
        ? "First choose a function: in the table, or with Shift and a click"
        : "";
    }
    byId("unzoom").hidden = zoom === top;
    const shares = graph.sides
      .map((_, side) => formatShare(graph.share(side, zoom)))
      .reverse()
      .join(" → ");
    byId("zoomed").textContent = zoom ? `${shares} in ${dataset.functions[graph.tree.func[zoom]].name}` : "";
    this.flame.show({ graph, whole, zoom, search: search?.isValid ? search : null, chosen });
  }

  #listen() {
    addEventListener("popstate", () => {
      [this.view, this.#editedField] = [viewFromUrl(), ""];
      this.#render();
    });
    addEventListener("focusout", () => (this.#editedField = ""));
    addEventListener("keydown", (event) => this.#press(event));
    this.#search.oninput = () => this.choose({ search: this.#search.value }, this.#search.id);
    const unfiltered = { filters: {}, range: null, baseline: null };
    /** @type {Record<string, Partial<View>>} */
    const changes = {
      "empty-reset": unfiltered,
      reset: { ...unfiltered, period: null, type: "", frames: "", search: "", function: "", graph: "", zoom: "", sort: "" },
      unzoom: { zoom: "" },
      "show-all": { graph: "", zoom: "" },
      "show-callers": { graph: "callers", zoom: "" },
      "show-callees": { graph: "callees", zoom: "" },
    };
    for (const [id, change] of Object.entries(changes)) byId(id).onclick = () => this.choose(change);
    byId("help").onclick = () => /** @type {HTMLDialogElement} */ (byId("keys")).showModal();
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    const { key, target } = event,
      { view } = this;
    const button = new Map([
      ["c", "compare"],
      ["d", "download"],
      ["p", "live"],
      ["t", "theme"],
      ["?", "help"],
    ]).get(key);
    if (target instanceof HTMLInputElement && target !== this.#search) return;
    if (target === this.#search && key === "Enter" && view.search) this.#table.goToCallers(view.search);
    else if (target === this.#search && key === "ArrowDown") focusFirstIn(byId("functions"));
    else if (target === this.#search && (key === "Escape" || key === "Enter")) {
      if (key === "Escape") this.choose({ search: "" });
      byId("scroller").focus();
    } else if (key === "Escape") {
      if (view.zoom) this.choose({ zoom: "" });
      else if (view.function) this.choose({ function: "", graph: "" });
      else this.choose(view.search ? { search: "" } : { range: null, baseline: null });
    } else if (target === this.#search || target instanceof HTMLSelectElement) return;
    else if (key === "/") (this.#search.focus(), this.#search.select());
    else if (key === "g") byId("scroller").focus();
    else if (button && !byId(button).closest("[hidden]")) byId(button).click();
    else return;
    event.preventDefault();
  }
}

const app = new App();
app.start().catch((error) => showEmpty("This profile cannot be shown", error.message));
