// What surrounds the graph: the heading, the legend, the empty states and the theme.

/** @param {Dataset} dataset @param {Graph} graph @param {boolean} isLive */
function showHeading({ packs, span, isDiff, stride }, { sides }, isLive) {
  const subject = isDiff ? packs.map((pack) => pack.title).join(" → ") : (packs[0]?.title ?? "");
  const amounts = sides.map(({ sum, unit, query: { type } }) => {
    const what = type === "cpu" && unit === "nanoseconds" ? "of CPU" : type === "off_cpu" ? "off CPU" : type;
    return `${formatValue(sum, unit)} ${what}`;
  });
  const [{ count, query }] = sides,
    shown = query.span ?? span;
  const parts = [amounts.reverse().join(" → ")];
  if (LEVELS.has(query.type)) {
    const moments = sides.map((side) => momentOf(side.query)).reverse();
    if (moments.every(Boolean)) parts[0] += ` at ${moments.map(formatDate).join(" → ")}`;
  } else if (sides.length === 1) {
    if (span[1] - span[0] >= 1000) parts[0] += ` in ${formatLength(shown)}`;
    if (query.type !== "samples" && packs.some((pack) => pack.hasTimes))
      parts.push(`${formatCount(count)} samples`);
    if (span[0] > 0 && !isLive) parts.push(formatDate(span[0]));
  }
  const idle = query.filters.idle || query.filters.wait ? [] : sides.map((side) => idleTimeOf(side.query));
  if (idle.some(Boolean))
    parts.push(`without ${idle.reverse().map((time) => formatValue(time, "nanoseconds")).join(" → ")} idle`);
  if (stride > 1) parts.push(`estimated from 1 sample in ${formatCount(stride)}`);
  byId("subject").textContent = subject;
  byId("summary").textContent = query.type ? parts.join(" · ") : "";
  document.title = subject ? `${subject} · stacktap` : "stacktap";
}

/** @param {Graph} graph @param {Weights[]} totals */
function showLegend({ tree, isComparison, comparesAmounts }, [{ total }]) {
  const kinds = new Set(tree.functions.filter((_, func) => total[func]).map(({ kind }) => kind));
  const entries = isComparison
    ? [
        [changeColour(-1), comparesAmounts ? "Shrank" : "Share shrank"],
        [changeColour(0), "Same"],
        [changeColour(1), comparesAmounts ? "Grew" : "Share grew"],
      ]
    : [...kinds].sort((a, b) => a - b).map((kind) => [kindColour(kind), KINDS[kind].label]);
  byId("legend").replaceChildren(
    ...entries.map(([colour, label]) => element("li", "", swatch(colour), label)),
  );
}

/** @param {Graph} graph @param {Search | null} search */
function showMatches(graph, search) {
  const shares = search?.isValid ? [...graph.matchedShares(search)].reverse().map(formatShare) : [];
  const verdict = shares.every((share) => share === "0%") ? "no match" : `${shares.join(" → ")} matched`;
  byId("matched").textContent = !search ? "" : search.isValid ? verdict : "invalid regex";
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

/** @param {Dataset} dataset @param {View} view @param {boolean} isLive @param {Side[]} sides */
function explainEmptiness({ packs, isDiff }, { filters, range, baseline, period }, isLive, [{ query, sum }]) {
  if (momentOf(query) && !sum) {
    return showEmpty("Nothing was in use at this reading", "Drag on the timeline to choose an earlier one.");
  }
  if (!sum && !filters.idle && !filters.wait && idleTimeOf(query))
    return showEmpty("All of this time was idle", "It was spent waiting for work. To see where, set Idle to shown.");
  if (!packs.some((pack) => pack.samples.time.length)) {
    if (period) {
      return showEmpty(
        "The history has nothing of this period",
        "The agent did not run then, or those profiles have made way for newer ones. Choose another period above.",
      );
    }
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
