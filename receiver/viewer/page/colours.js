// What the colours mean: a language, or a change.

/**
 * The kinds of frame. Those before "other" stand at the numbers that the format gives them, and
 * `kindNamed` adds the rest.
 */
const KINDS = [
  { id: "process", label: "Process", hue: 220, saturation: 14, isScript: false },
  { id: "native", label: "Native", hue: 40, saturation: 88, isScript: false },
  { id: "kernel", label: "Kernel", hue: 262, saturation: 62, isScript: false },
  { id: "go", label: "Go", hue: 172, saturation: 52, isScript: false },
  { id: "rust", label: "Rust", hue: 18, saturation: 82, isScript: false },
  { id: "python", label: "Python", hue: 211, saturation: 82, isScript: true },
  { id: "ruby", label: "Ruby", hue: 347, saturation: 78, isScript: true },
  { id: "truncated", label: "Truncated", hue: 75, saturation: 32, isScript: false },
  { id: "java", label: "Java", hue: 128, saturation: 48, isScript: true },
  { id: "javascript", label: "JavaScript", hue: 305, saturation: 52, isScript: true },
  { id: "other", label: "Other", hue: 29, saturation: 58, isScript: false },
];
const PROCESS = 0;
const NATIVE = 1;
const RUST = 4;
const TRUNCATED = 7;
/** Never stored. It is shown for a native frame without a binary, which in another tool's file may be of any language. */
const OTHER = KINDS.length - 1;

/** The languages that the format stores by name. */
const NAMED_KINDS = new Map([
  ["php", { label: "PHP", hue: 236 }],
  ["dotnet", { label: ".NET", hue: 284 }],
  ["perl", { label: "Perl", hue: 191 }],
  ["beam", { label: "Erlang", hue: 98 }],
]);

/**
 * Returns the index of a kind that a profile gives by name. An unknown one's label and colour follow from the name.
 * @param {string} name
 */
function kindNamed(name) {
  const known = KINDS.findIndex(({ id }) => id === name);
  if (known >= 0) return known;
  const label = name.charAt(0).toUpperCase() + name.slice(1);
  const look = NAMED_KINDS.get(name) ?? { label, hue: (hashText(name) >>> 0) % 360 };
  return KINDS.push({ id: name, ...look, saturation: 60, isScript: true }) - 1;
}

const isDark = () => document.documentElement.dataset.theme === "dark";

/**
 * @param {number} hue
 * @param {number} saturation
 * @param {number} strength From 0, which is close to the background, to 1
 */
function tint(hue, saturation, strength) {
  return isDark()
    ? `hsl(${hue} ${saturation * 0.66}% ${20 + 20 * strength}%)`
    : `hsl(${hue} ${saturation}% ${93 - 24 * strength}%)`;
}

/** @param {number} kind @param {number} [hash] Varies the shade, so that neighbours differ */
function kindColour(kind, hash = 0x44) {
  const { hue, saturation } = KINDS[kind];
  return tint(hue + (hash & 7) - 4, saturation, 0.55 + ((hash >> 4) & 7) * 0.055);
}

const mutedColour = () => tint(220, 14, 0.05);

/** @param {number} change From -1 to 1, as a part of the largest */
function changeColour(change) {
  const strength = Math.sqrt(Math.min(1, Math.abs(change)));
  return strength < 0.1
    ? tint(220, 10, 0.15)
    : tint(change > 0 ? 4 : 212, 25 + 65 * strength, 0.1 + strength);
}
