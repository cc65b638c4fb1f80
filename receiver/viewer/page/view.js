// What the reader has chosen. It lives in the URL's fragment, so Back, reload and a copied link work.

/** @typedef {ReturnType<typeof viewFromUrl>} View */

function viewFromUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const text = (/** @type {string} */ key) => parameters.get(key) ?? "";
  /** @param {string} key @returns {Span | null} */
  const span = (key) => {
    const [from, to] = text(key)
      .split("-")
      .map((millis) => Number(millis) * 1000);
    return from < to && to < 1e16 ? [from, to] : null;
  };
  for (const key of parameters.keys()) if (key.startsWith(LABEL)) addLabelFilter(key.slice(LABEL.length));
  return {
    type: text("type"),
    /** @type {Record<string, string>} */
    filters: Object.fromEntries([...FILTERS.map(({ key }) => key), "trace", "idle"].map((key) => [key, text(key)])),
    frames: FRAME_CHOICES.find((choice) => choice === text("frames")) ?? "",
    /** The part of the history that is open in place of the live view. */
    period: span("period"),
    range: span("range"),
    baseline: span("baseline"),
    search: text("search"),
    function: text("function"),
    /** `callers`, `callees`, or empty for the whole graph. */
    graph: text("graph"),
    zoom: text("zoom"),
    /** A column, after `-` for the other direction. */
    sort: text("sort"),
  };
}

/**
 * @param {View} view
 * @param {boolean} isStep Whether Back should return to the view before
 */
function viewToUrl({ filters, period, range, baseline, ...texts }, isStep) {
  const span = (/** @type {Span | null} */ span) => span?.map((micros) => micros / 1000).join("-") ?? "";
  const spans = { period: span(period), range: span(range), baseline: span(baseline) };
  const entries = Object.entries({ ...filters, ...spans, ...texts });
  const fragment = new URLSearchParams(entries.filter(([, value]) => value)).toString();
  if (fragment !== location.hash.slice(1))
    history[isStep ? "pushState" : "replaceState"](null, "", `#${fragment}`);
}
