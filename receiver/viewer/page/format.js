// Numbers and times, as people read them.

/** @type {Map<string, [number, string][]>} */
const MAGNITUDES = new Map([
  [
    "nanoseconds",
    [
      [3600e9, " h"],
      [60e9, " min"],
      [1e9, " s"],
      [1e6, " ms"],
      [1e3, " µs"],
      [1, " ns"],
    ],
  ],
  [
    "bytes",
    [
      [2 ** 40, " TiB"],
      [2 ** 30, " GiB"],
      [2 ** 20, " MiB"],
      [2 ** 10, " KiB"],
      [1, " B"],
    ],
  ],
]);
/** @type {[number, string][]} */
const COUNT_MAGNITUDES = [
  [1e12, " T"],
  [1e9, " G"],
  [1e6, " M"],
];

/** @param {number} count */
const formatCount = (count) => String(Math.round(count)).replace(/\B(?=(\d{3})+$)/g, ",");

/** @param {number} value @param {string} unit @returns {string} */
function formatValue(value, unit) {
  if (unit === "millionths") {
    return value < 1e8 ? String(Number((value / 1e6).toPrecision(3))) : formatValue(value / 1e6, "count");
  }
  const magnitude = (MAGNITUDES.get(unit) ?? COUNT_MAGNITUDES).find(([size]) => value >= size);
  if (!magnitude) return formatCount(value);
  const scaled = value / magnitude[0];
  return (scaled >= 100 ? Math.round(scaled) : Number(scaled.toPrecision(3))) + magnitude[1];
}

/**
 * Never rounds a part to nothing or to the whole.
 * @param {number} share
 */
function formatShare(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  if (share >= 0.9995 && share < 1.0005) return share > 1 - 1e-12 ? "100%" : ">99.9%";
  return share > 0 ? `${(share * 100).toFixed(1)}%` : "0%";
}

/**
 * A change of share, in percentage points. That of a level is an amount.
 * @param {number} change
 * @param {Graph} graph
 */
function changeElement(change, { showsGrowth, sides: [{ whole, unit }] }) {
  const size = showsGrowth ? formatValue(Math.abs(change * whole), unit) : Math.abs(change * 100).toFixed(1);
  if (Number(size) === 0) return element("span", "faint", size);
  return element("span", change > 0 ? "grew" : "shrank", (change > 0 ? "+" : "−") + size);
}

/**
 * In the reader's time zone.
 * @param {number} micros
 * @param {number} [decimals]
 */
function formatClock(micros, decimals = 0) {
  const date = new Date(micros / 1000);
  const fraction = String(date.getMilliseconds()).padStart(3, "0").slice(0, decimals);
  return date.toTimeString().slice(0, 8) + (fraction && `.${fraction}`);
}

/** @param {number} micros */
function formatDate(micros) {
  const date = new Date(micros / 1000);
  const parts = [date.getFullYear(), date.getMonth() + 1, date.getDate()];
  return `${parts.map((part) => String(part).padStart(2, "0")).join("-")} ${formatClock(micros)}`;
}

/** @param {Span} span */
const formatLength = ([from, to]) => formatValue((to - from) * 1000, "nanoseconds");

/** @param {string} path */
const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);

/**
 * FNV-1a.
 * @param {string} text
 */
function hashText(text) {
  let hash = 0x811c9dc5;
  for (let index = 0; index < text.length; index++)
    hash = Math.imul(hash ^ text.charCodeAt(index), 0x01000193);
  return hash | 0;
}
