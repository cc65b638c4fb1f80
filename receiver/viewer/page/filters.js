// The menus that choose the type, the frames and the samples.

const MAX_OPTIONS = 500;
const TYPE_LABELS = new Map([
  ["cpu", "CPU"],
  ["off_cpu", "Off CPU"],
  ["wall", "Wall clock"],
  ["await", "Suspended tasks"],
  ["alloc", "Allocated bytes"],
  ["alloc_objects", "Allocated objects"],
  ["heap", "Live bytes"],
  ["heap_objects", "Live objects"],
  ["resident", "Resident bytes"],
]);

/**
 * @param {HTMLSelectElement} select
 * @param {[string, string][]} options Values and labels
 * @param {string} chosen
 * @param {boolean} isUpdate Whether a live profile is the cause. A menu that is in use then waits
 */
function fillSelect(select, options, chosen, isUpdate) {
  select.onblur = null;
  if (isUpdate && document.activeElement === select) {
    select.onblur = () => fillSelect(select, options, chosen, false);
    return;
  }
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  select.value = chosen;
  /** @type {HTMLElement} */ (select.parentElement).hidden = !options.some(([value]) => value);
}

/** @param {(change: Partial<View>) => void} choose */
function createFilters(choose) {
  const type = /** @type {HTMLSelectElement} */ (byId("type"));
  type.onchange = () => choose({ type: type.value, zoom: "" });
  const frames = /** @type {HTMLSelectElement} */ (byId("frames"));
  frames.onchange = () => choose({ frames: frames.value, zoom: "" });
  const chooseFilter = (/** @type {Event} */ { target }) => {
    const { id, value } = /** @type {HTMLSelectElement} */ (target);
    choose({ filters: { ...viewFromUrl().filters, [id.slice("filter-".length)]: value } });
  };
  for (const id of ["filters", "filter-idle"]) byId(id).addEventListener("change", chooseFilter, true);
  addFilterMenus();
}

/** Each new label brings another. */
function addFilterMenus() {
  for (const { key, label } of FILTERS.slice(byId("filters").children.length)) {
    const select = element("select", "");
    select.id = `filter-${key}`;
    const choice = element("label", "choice", label, select);
    choice.hidden = true;
    byId("filters").append(choice);
  }
}

/**
 * The time spent waiting for work that the query picks, or would if that were not left out.
 * @param {Query} query
 */
function idleTimeOf(query) {
  let sum = 0;
  const packs = query.packs.filter(({ owners }) => owners.some(waitOf));
  eachSample({ ...query, packs, filters: { ...query.filters, wait: "idle" } }, ({ samples }) => (sample) => {
    sum += samples.value[sample];
  });
  return sum;
}

/**
 * Each filter offers what the others leave, the busiest first.
 * @param {Dataset} dataset
 * @param {Query} query
 * @param {boolean} isUpdate
 */
function showFilters({ types, functions, frames, knowsWaits }, query, isUpdate) {
  addFilterMenus();
  const idleSelect = /** @type {HTMLSelectElement} */ (byId("filter-idle"));
  const idleChoice = /** @type {HTMLElement} */ (idleSelect.parentElement);
  if (!isUpdate || document.activeElement !== idleSelect) idleSelect.value = query.filters.idle ? "shown" : "";
  idleChoice.hidden = !knowsWaits || !!query.filters.wait || !idleTimeOf(query);
  idleChoice.classList.toggle("set", !!query.filters.idle);
  const typeSelect = /** @type {HTMLSelectElement} */ (byId("type"));
  fillSelect(
    typeSelect,
    types.map((type) => [type, TYPE_LABELS.get(type) ?? type]),
    query.type,
    isUpdate,
  );
  const framesSelect = /** @type {HTMLSelectElement} */ (byId("frames"));
  const framesChoice = /** @type {HTMLElement} */ (framesSelect.parentElement);
  if (framesSelect.value !== frames) framesSelect.value = frames;
  framesChoice.hidden &&= !frames && !functions.some(({ kind }) => KINDS[kind].isScript);
  framesChoice.classList.toggle("set", !!frames);
  /** @type {{value: number, lists: string[][]}[]} */
  const owners = [];
  /** @param {Query} query @param {number} weight */
  const addOwners = (query, weight) =>
    eachSample(query, ({ owners: own, samples }) => {
      const first = owners.length;
      for (const owner of own) owners.push({ value: 0, lists: filterValuesOf(owner) });
      return (sample) => (owners[first + samples.owner[sample]].value += samples.value[sample] * weight);
    });
  const { trace, idle, wait } = query.filters;
  const unfiltered = { ...query, filters: { trace, idle: idle || wait } };
  addOwners(atLastReading(unfiltered), 1);
  // What has ended before the last reading has no share in it, and can still be chosen.
  if (LEVELS.has(query.type)) addOwners(unfiltered, 1e-30);
  showTraceFilter(query);
  // The view lacks a label that came after it was read, and every filter after a reset.
  const chosen = FILTERS.map(({ key }) => query.filters[key] ?? "");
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
    fillSelect(select, [["", "all"], ...options], chosen[index], isUpdate);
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
