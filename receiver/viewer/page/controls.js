// What surrounds the graph: the heading, the filters, the legend and the empty states.

const MAX_OPTIONS = 500;
const TYPE_LABELS = new Map([
  ["cpu", "CPU"],
  ["off_cpu", "Off CPU"],
]);

/**
 * @param {HTMLSelectElement} select
 * @param {[string, string][]} options Values and labels
 * @param {string} chosen
 */
function fillSelect(select, options, chosen) {
  // A list that is open must not change under the pointer when a live profile arrives.
  if (document.activeElement !== select || select.value !== chosen) {
    select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  }
  select.value = chosen;
}

/** @param {(change: Partial<View>) => void} choose */
function createFilters(choose) {
  const type = /** @type {HTMLSelectElement} */ (byId("type"));
  type.onchange = () => choose({ type: type.value, zoom: "" });
  for (const { key, label } of FILTERS) {
    const select = element("select", "");
    select.id = `filter-${key}`;
    select.onchange = () => choose({ filters: { ...viewFromUrl().filters, [key]: select.value } });
    const choice = element("label", "choice", label, select);
    choice.hidden = true;
    byId("filters").append(choice);
  }
}

/**
 * Each filter offers what the others leave, the busiest first.
 * @param {string[]} types
 * @param {Query} query
 */
function showFilters(types, query) {
  const typeSelect = /** @type {HTMLSelectElement} */ (byId("type"));
  fillSelect(
    typeSelect,
    types.map((type) => [type, TYPE_LABELS.get(type) ?? type]),
    query.type,
  );
  /** @type {HTMLElement} */ (typeSelect.parentElement).hidden = !types.length;
  /** @type {{value: number, lists: string[][]}[]} */
  const owners = [];
  eachSample({ ...query, filters: { trace: query.filters.trace } }, ({ owners: own, samples }) => {
    const first = owners.length;
    for (const owner of own) owners.push({ value: 0, lists: filterValuesOf(owner) });
    return (sample) => (owners[first + samples.owner[sample]].value += samples.value[sample]);
  });
  showTraceFilter(query);
  const chosen = FILTERS.map(({ key }) => query.filters[key]);
  FILTERS.forEach(({ key }, index) => {
    const passing = owners.filter(({ value, lists }) => {
      return (
        value &&
        lists.every((list, other) => other === index || !chosen[other] || list.includes(chosen[other]))
      );
    });
    const options = optionsOf(
      passing.map(({ value, lists }) => ({ value, list: lists[index] })),
      chosen[index],
    );
    const select = /** @type {HTMLSelectElement} */ (byId(`filter-${key}`));
    const choice = /** @type {HTMLElement} */ (select.parentElement);
    fillSelect(select, [["", "all"], ...options], chosen[index]);
    choice.hidden = !options.length;
    choice.classList.toggle("set", !!chosen[index]);
  });
}

/**
 * A process or thread that shares its name is also offered by its number, under that name.
 * @param {{value: number, list: string[]}[]} owners
 * @param {string} chosen
 * @returns {[string, string][]}
 */
function optionsOf(owners, chosen) {
  /** @type {Map<string, {value: number, instances: Map<string, number>}>} */
  const groups = new Map();
  for (const {
    value,
    list: [name, instance],
  } of owners.filter(({ list }) => list.some(Boolean))) {
    const group = groups.get(name || instance) ?? { value: 0, instances: new Map() };
    groups.set(name || instance, group);
    group.value += value;
    if (instance) group.instances.set(instance, (group.instances.get(instance) ?? 0) + value);
  }
  const sum = owners.reduce((sum, { value }) => sum + value, 0);
  /** @param {string} name @param {number} value @param {string} indent @returns {[string, string]} */
  const option = (name, value, indent) => [
    name,
    name === chosen ? name : `${indent}${name} · ${formatShare(value / sum)}`,
  ];
  const options = [...groups]
    .sort((a, b) => b[1].value - a[1].value)
    .flatMap(([name, { value, instances }]) => {
      const busiest =
        instances.size > 1 ? [...instances].sort((a, b) => b[1] - a[1]).slice(0, MAX_OPTIONS / 10) : [];
      return [
        option(name, value, ""),
        ...busiest.map(([instance, value]) => option(instance, value, "\u2003")),
      ];
    })
    .slice(0, MAX_OPTIONS);
  return chosen && options.every(([value]) => value !== chosen) ? [...options, [chosen, chosen]] : options;
}

/** @param {Dataset} dataset @param {Graph} graph @param {boolean} isLive */
function showHeading({ packs, span, isDiff }, { sides }, isLive) {
  const subject = isDiff ? packs.map((pack) => pack.title).join(" → ") : (packs[0]?.title ?? "");
  const amounts = sides.map(({ sum, unit, query: { type } }) => {
    const what = type === "cpu" && unit === "nanoseconds" ? "of CPU" : type === "off_cpu" ? "off CPU" : type;
    return `${formatValue(sum, unit)} ${what}`;
  });
  const [{ count, query }] = sides,
    shown = query.span ?? span;
  const parts = [amounts.reverse().join(" → ")];
  if (sides.length === 1) {
    if (span[1] - span[0] >= 1000) parts[0] += ` in ${formatLength(shown)}`;
    if (query.type !== "samples" && packs.some((pack) => pack.hasTimes))
      parts.push(`${formatCount(count)} samples`);
    if (span[0] > 0 && !isLive) parts.push(formatDate(span[0]));
  }
  byId("subject").textContent = subject;
  byId("summary").textContent = query.type ? parts.join(" · ") : "";
  document.title = subject ? `${subject} · stacktap` : "stacktap";
}

/** @param {Graph} graph @param {Weights[]} totals */
function showLegend({ tree, isComparison }, [{ total }]) {
  const kinds = new Set(tree.functions.filter((_, func) => total[func]).map(({ kind }) => kind));
  const entries = isComparison
    ? [
        [changeColour(-1), "Share shrank"],
        [changeColour(0), "Same"],
        [changeColour(1), "Share grew"],
      ]
    : [...kinds].sort((a, b) => a - b).map((kind) => [kindColour(kind), KINDS[kind].label]);
  byId("legend").replaceChildren(
    ...entries.map(([colour, label]) => element("li", "", swatch(colour), label)),
  );
}

/** @param {Graph} graph @param {Search | null} search */
function showMatches(graph, search) {
  const shares = search?.isValid ? [...graph.matchedShares(search)].reverse().map(formatShare) : [];
  byId("matched").textContent = !search
    ? ""
    : search.isValid
      ? `${shares.join(" → ")} matched`
      : "invalid regex";
}

/**
 * Takes the place of the graph.
 * @param {string} title
 * @param {string} advice
 * @param {boolean} [offersReset]
 */
function showEmpty(title, advice, offersReset = false) {
  /** @type {HTMLElement} */ (document.querySelector("main")).hidden = !!title;
  byId("empty").hidden = !title;
  byId("empty-title").textContent = title;
  byId("empty-advice").textContent = advice;
  byId("empty-reset").hidden = !offersReset;
  /** @type {HTMLButtonElement} */ (byId("download")).disabled = !!title;
  if (title) tooltip.hide();
}

/** @param {Dataset} dataset @param {View} view @param {boolean} isLive */
function explainEmptiness({ packs, isDiff }, { filters, range, baseline }, isLive) {
  if (!packs.some((pack) => pack.samples.time.length)) {
    if (!isLive) {
      return showEmpty(
        "This recording has no samples",
        "Nothing that was recorded ran for long enough. Record while it is busy, for longer, or at a higher rate with -F.",
      );
    }
    return packs.length
      ? showEmpty(
          "Nothing has run yet",
          "The agent is sampling, but the processes that it may see have been idle. Give one some work, or check the target rules.",
        )
      : showEmpty(
          "Waiting for the first profile",
          "The agent sends one after each collection interval, which is 10 seconds by default. This page updates by itself.",
        );
  }
  if (range || baseline || Object.values(filters).some(Boolean)) {
    const where = isDiff || baseline ? "on one side of the comparison" : "here";
    return showEmpty(
      "No samples match",
      `With these filters and ranges, nothing is left ${where}.${isLive ? " Old profiles leave the live window." : ""}`,
      true,
    );
  }
  showEmpty("No samples of this type", "Choose another type above.");
}

/**
 * A choice is kept across visits; without one, the page follows the system.
 * @param {() => void} repaint
 */
function followTheme(repaint) {
  const system = matchMedia("(prefers-color-scheme: dark)"),
    root = document.documentElement.dataset;
  /**
   * A browser may forbid storage.
   * @param {(storage: Storage) => string | null | void} use
   */
  const stored = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null;
    }
  };
  const apply = () =>
    (root.theme =
      stored((storage) => storage.getItem("stacktap-theme")) || (system.matches ? "dark" : "light"));
  apply();
  system.onchange = () => (apply(), repaint());
  byId("theme").onclick = () => {
    const theme = (root.theme = isDark() ? "light" : "dark");
    stored((storage) =>
      isDark() === system.matches
        ? storage.removeItem("stacktap-theme")
        : storage.setItem("stacktap-theme", theme),
    );
    repaint();
  };
}
