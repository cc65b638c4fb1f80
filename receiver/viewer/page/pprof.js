// The samples that are shown, as pprof's `profile.proto`. Made here, so that a saved page can do it too.

class Protobuf {
  /** @type {number[]} */
  bytes = [];

  /** @param {number} value */
  #varint(value) {
    if (value < 0) return this.#bigVarint(BigInt.asUintN(64, BigInt(value)));
    for (; value >= 0x80; value = Math.floor(value / 0x80)) this.bytes.push((value % 0x80) | 0x80);
    this.bytes.push(value);
  }

  /** @param {bigint} value */
  #bigVarint(value) {
    for (; value >= 0x80n; value >>= 7n) this.bytes.push(Number(value & 0x7fn) | 0x80);
    this.bytes.push(Number(value));
  }

  /**
   * A list of numbers is packed.
   * @param {number} field
   * @param {number | number[] | Uint8Array | Protobuf} value
   */
  add(field, value) {
    if (typeof value === "number") {
      this.#varint(field * 8);
      this.#varint(value);
      return this;
    }
    const packed = new Protobuf();
    if (Array.isArray(value)) for (const number of value) packed.#varint(number);
    const bytes =
      value instanceof Uint8Array ? value : value instanceof Protobuf ? value.bytes : packed.bytes;
    this.#varint(field * 8 + 2);
    this.#varint(bytes.length);
    for (const byte of bytes) this.bytes.push(byte);
    return this;
  }
}

/**
 * A message whose fields are numbered from 1.
 * @param {...(number | number[] | Protobuf)} values
 */
const messageOf = (...values) =>
  values.reduce((/** @type {Protobuf} */ out, value, index) => out.add(index + 1, value), new Protobuf());

const PPROF_TYPES = new Map([
  ["alloc", "alloc_space"],
  ["heap", "inuse_space"],
  ["heap_objects", "inuse_objects"],
]);

const PPROF = {
  sampleType: 1,
  sample: 2,
  mapping: 3,
  location: 4,
  function: 5,
  string: 6,
  time: 9,
  duration: 10,
};

/** @param {Side} side @param {Span} span */
function encodePprof({ query, unit }, span) {
  const profile = new Protobuf(),
    encoder = new TextEncoder();
  /**
   * A table that writes each entry when it is first asked for.
   * @param {number} field
   * @param {number} firstId
   */
  const table = (field, firstId) => {
    /** @type {Map<string, number>} */
    const ids = new Map();
    return (/** @type {string} */ key, /** @type {(id: number) => Uint8Array | Protobuf} */ make) => {
      let id = ids.get(key);
      if (id === undefined) {
        ids.set(key, (id = firstId + ids.size));
        profile.add(field, make(id));
      }
      return id;
    };
  };
  const strings = table(PPROF.string, 0);
  const [mappings, functions, locations] = [PPROF.mapping, PPROF.function, PPROF.location].map((field) =>
    table(field, 1),
  );
  const string = (/** @type {string} */ text) => strings(text, () => encoder.encode(text));
  /** @param {Place} place */
  const locationOf = ({ name, file, module, line }) => {
    // The last field says that there are names, so that pprof does not look for the file.
    const mapping = module ? mappings(module, (id) => messageOf(id, 0, 0, 0, string(module), 0, 1)) : 0;
    const func = functions(`${name}\n${file}`, (id) => messageOf(id, string(name), 0, string(file)));
    return locations(`${mapping} ${func} ${line}`, (id) => messageOf(id, mapping, 0, messageOf(func, line)));
  };
  /** @param {Owner} owner @param {Link | undefined} link */
  const labelsOf = ({ resource, thread }, link) => {
    const pairs = resource.attributes.concat(
      thread
        ? [
            ["thread.id", thread[0]],
            ["thread.name", thread[1]],
          ]
        : [],
    );
    if (link?.trace) pairs.push(["trace_id", link.trace]);
    if (link) pairs.push(["span_id", link.span]);
    return pairs.map(([key, value]) =>
      typeof value === "number" ? messageOf(string(key), 0, value) : messageOf(string(key), string(value)),
    );
  };

  string("");
  profile.add(PPROF.sampleType, messageOf(string(PPROF_TYPES.get(query.type) ?? query.type), string(unit)));
  profile.add(PPROF.time, span[0] * 1000).add(PPROF.duration, (span[1] - span[0]) * 1000);
  for (const pack of query.packs) {
    const { sites, places, owners, links, samples } = pack;
    /**
     * By site, owner and link.
     * @type {Map<string, {first: number, value: number}>}
     */
    const sums = new Map();
    eachSample({ ...query, packs: [pack] }, () => (sample) => {
      const key = `${samples.site[sample]} ${samples.owner[sample]} ${samples.link[sample]}`;
      const sum = sums.get(key) ?? { first: sample, value: 0 };
      sum.value += samples.value[sample];
      sums.set(key, sum);
    });
    /** @type {number[]} */
    const ids = [];
    for (const { first, value } of sums.values()) {
      const stack = [];
      for (let site = samples.site[first]; site; site = sites.parent[site]) {
        const place = sites.place[site];
        if (places[place].kind === PROCESS || sites.node[site] < 0) continue;
        stack.push((ids[place] ??= locationOf(places[place])));
      }
      const sample = messageOf(stack, [value]);
      for (const label of labelsOf(owners[samples.owner[first]], links[samples.link[first] - 1]))
        sample.add(3, label);
      profile.add(PPROF.sample, sample);
    }
  }
  return new Uint8Array(profile.bytes);
}

/** @param {Side} side @param {Span} span */
async function downloadPprof(side, span) {
  const link = element("a", "");
  link.href = URL.createObjectURL(
    new Blob([await transformed(encodePprof(side, span), new CompressionStream("gzip"))]),
  );
  link.download = `${side.query.type.replace(/\W+/g, "_")}.pb.gz`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
