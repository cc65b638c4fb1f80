// The filter by trace or span. There may be as many as samples, so it is a field and not a list.

const MAX_SUGGESTED_TRACES = 20;

/** @typedef {{trace: string, span: string}} Link In hexadecimal. `trace` is empty if it is not known */

/**
 * For each of a pack's links, whether it passes. Entry 0 is for the samples that have none.
 * @param {Pack} pack
 * @param {string} [text] The start of a trace id or of a span id, or a `traceparent` header
 */
function linksPassing({ links }, text = "") {
  const wanted = text
    .trim()
    .toLowerCase()
    .replace(/^\w\w-(\w{32})-\w{16}-\w\w$/, "$1");
  if (!wanted) return null;
  return [false, ...links.map(({ trace, span }) => trace.startsWith(wanted) || span.startsWith(wanted))];
}

/** @param {(change: Partial<View>, field: string) => void} choose */
function createTraceFilter(choose) {
  const input = /** @type {HTMLInputElement} */ (byId("filter-trace"));
  input.oninput = () => choose({ filters: { ...viewFromUrl().filters, trace: input.value } }, input.id);
}

/**
 * Suggests the busiest traces among those that the other filters leave.
 * @param {Query} query
 */
function showTraceFilter(query) {
  const input = /** @type {HTMLInputElement} */ (byId("filter-trace"));
  const choice = /** @type {HTMLElement} */ (input.parentElement);
  const chosen = query.filters.trace ?? "";
  if (input.value !== chosen) input.value = chosen;
  choice.classList.toggle("set", !!chosen);
  choice.hidden = !chosen && !query.packs.some((pack) => pack.links.length);
  // A list that is open must not change under the pointer.
  if (choice.hidden || document.activeElement === input) return;

  /** @type {Map<string, number>} */
  const totals = new Map();
  let sum = 0;
  eachSample({ ...query, filters: { ...query.filters, trace: "" } }, ({ links, samples }) => (sample) => {
    const link = links[samples.link[sample] - 1],
      id = link && (link.trace || link.span);
    sum += samples.value[sample];
    if (id) totals.set(id, (totals.get(id) ?? 0) + samples.value[sample]);
  });
  const busiest = [...totals].sort((a, b) => b[1] - a[1]).slice(0, MAX_SUGGESTED_TRACES);
  byId("traces").replaceChildren(...busiest.map(([id, value]) => new Option(formatShare(value / sum), id)));
}
