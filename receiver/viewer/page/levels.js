// A level, such as the live heap, is never added up over time. One reading of it is shown, or two are compared.

const LEVELS = new Set(["heap", "heap_objects", "resident"]);

/** @param {Owner} owner */
const hostOf = (owner) => `${attributeOf(owner, "host.name")}\n${attributeOf(owner, "host.id")}`;

/**
 * Narrows a query of a level to the last reading that it picks on each host.
 * @param {Query} query
 * @returns {Query}
 */
function atLastReading(query) {
  if (!LEVELS.has(query.type)) return query;
  /** @type {Map<string, number>} */
  const moments = new Map();
  eachSample(query, ({ owners, samples: { owner, time } }) => {
    const hosts = owners.map(hostOf);
    return (sample) => {
      const host = hosts[owner[sample]];
      moments.set(host, Math.max(time[sample], moments.get(host) ?? 0));
    };
  });
  return { ...query, moments };
}

/**
 * The moments of a level's readings in their order, each with the sum over all hosts by then.
 * @param {Query} query
 * @returns {[number, number][]}
 */
function readingsOf(query) {
  /** @type {Map<number, Map<string, number>>} */
  const moments = new Map();
  eachSample(query, ({ owners, samples: { owner, time, value } }) => {
    const hosts = owners.map(hostOf);
    return (sample) => {
      const sums = moments.get(time[sample]) ?? new Map(),
        host = hosts[owner[sample]];
      moments.set(time[sample], sums.set(host, (sums.get(host) ?? 0) + value[sample]));
    };
  });
  /** @type {Map<string, number>} */
  const latest = new Map();
  return [...moments]
    .sort((a, b) => a[0] - b[0])
    .map(([moment, sums]) => {
      for (const [host, sum] of sums) latest.set(host, sum);
      return [moment, [...latest.values()].reduce((a, b) => a + b)];
    });
}

/**
 * When the reading was taken that a narrowed query shows, or 0.
 * @param {Query} query
 */
const momentOf = ({ moments }) => Math.max(0, ...(moments?.values() ?? []));
