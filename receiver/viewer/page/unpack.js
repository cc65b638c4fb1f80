// Reads a packed profile. `formats/src/page/mod.rs` describes the format.

const PACK_VERSION = "2";
const HEX_PAIRS = Array.from({ length: 256 }, (_, byte) => byte.toString(16).padStart(2, "0"));

/**
 * @typedef {[number, number]} Span From and to, in microseconds since 1970
 * @typedef {{name: string, unit: string, scale: number}} EventType
 * @typedef {{name: string, attributes: [string, string | number][]}} Resource
 * @typedef {{kind: number, name: string, file: string, module: string, line: number}} Place
 * @typedef {{resource: Resource, thread: [number, string] | undefined, values?: string[][]}} Owner
 * @typedef {ReturnType<typeof unpack>} Pack
 */

class PackReader {
  position = 0;

  /** @param {Uint8Array} bytes */
  constructor(bytes) {
    this.bytes = bytes;
  }

  number() {
    let byte = this.bytes[this.position++];
    if (byte < 0x80) return byte;
    let value = byte & 0x7f;
    for (let scale = 0x80; byte >= 0x80; scale *= 0x80) {
      byte = this.bytes[this.position++];
      value += (byte & 0x7f) * scale;
    }
    if (byte === undefined) throw new Error("The profile is truncated.");
    return value;
  }

  /**
   * Empty if the bytes are all zero.
   * @param {number} length
   */
  hex(length) {
    let text = "";
    for (const byte of this.bytes.subarray(this.position, (this.position += length)))
      text += HEX_PAIRS[byte];
    return /[^0]/.test(text) ? text : "";
  }
}

/** @param {Uint8Array} bytes @param {GenericTransformStream} transform */
async function transformed(bytes, transform) {
  return new Uint8Array(await new Response(new Response(bytes).body?.pipeThrough(transform)).arrayBuffer());
}

/** @param {Uint8Array} gzipped */
async function inflateAndUnpack(gzipped) {
  const bytes = await transformed(gzipped, new DecompressionStream("gzip")).catch(() => {
    throw new Error("The profile in this page is damaged.");
  });
  return unpack(new PackReader(bytes));
}

/** @param {PackReader} reader */
function unpack(reader) {
  const length = reader.number();
  /**
   * @type {{title: string, startMicros: number, durationMicros: number, events: EventType[],
   *   resources: Resource[], threads: [number, string][], texts: string[], kinds?: string[]}}
   */
  const header = JSON.parse(
    new TextDecoder().decode(reader.bytes.subarray(reader.position, reader.position + length)),
  );
  reader.position += length;
  const text = () => header.texts[reader.number()];
  const kinds = [...Array(OTHER).keys(), ...(header.kinds ?? []).map(kindNamed)];
  /** @type {Place[]} */
  const places = Array.from({ length: reader.number() }, () => {
    const place = {
      kind: kinds[reader.number()],
      name: text(),
      file: text(),
      module: text(),
      line: reader.number(),
    };
    if (place.kind === NATIVE && !place.module) place.kind = OTHER;
    return place;
  });
  const { sites, leaves } = unpackStacks(reader);
  const { title, events, startMicros } = header;
  /** @type {Span} */
  const span = [startMicros, startMicros + header.durationMicros];
  return { title, events, span, places, sites, ...unpackSamples(reader, header, leaves) };
}

/**
 * A site is a place, reached by way of its parent site. Site 0 is the root.
 * @param {PackReader} reader
 */
function unpackStacks(reader) {
  const leaves = new Int32Array(reader.number());
  // Each site takes at least a byte.
  const room = reader.bytes.length - reader.position + 1;
  const parent = new Int32Array(room),
    place = new Int32Array(room),
    path = [0];
  let count = 1;
  for (let stack = 0; stack < leaves.length; stack++) {
    let depth = reader.number();
    for (let own = reader.number(); own > 0; own--) {
      parent[count] = path[depth];
      place[count] = reader.number();
      path[++depth] = count++;
    }
    leaves[stack] = path[depth];
  }
  const sites = {
    parent: parent.slice(0, count),
    place: place.slice(0, count),
    /** The site's node in the dataset's tree, or -1 if its frame is hidden. */
    node: new Int32Array(count),
    /** The node of a sample that ends here. */
    leaf: new Int32Array(count),
  };
  return { sites, leaves };
}

/**
 * @param {PackReader} reader
 * @param {{startMicros: number, events: EventType[], resources: Resource[], threads: [number, string][]}} header
 * @param {Int32Array} leaves
 */
function unpackSamples(reader, header, leaves) {
  const count = reader.number();
  const samples = {
    event: new Uint16Array(count),
    owner: new Int32Array(count),
    site: new Int32Array(count),
    /** A position in `links`, counted from 1. */
    link: new Int32Array(count),
    time: new Float64Array(count),
    value: new Float64Array(count),
  };
  /** @type {Owner[]} */
  const owners = [];
  /** @type {Map<number, number>} */
  const ownerIndices = new Map();
  for (let index = 0, clock = header.startMicros; index < count; index++) {
    const event = reader.number(),
      resource = reader.number(),
      thread = reader.number();
    const key = resource * (header.threads.length + 1) + thread;
    let owner = ownerIndices.get(key);
    if (owner === undefined) {
      ownerIndices.set(key, (owner = owners.length));
      owners.push({ resource: header.resources[resource], thread: header.threads[thread - 1] });
    }
    samples.event[index] = event;
    samples.owner[index] = owner;
    samples.site[index] = leaves[reader.number()];
    samples.time[index] = clock += reader.number();
    samples.value[index] = reader.number() * header.events[event].scale;
  }
  /** @type {Link[]} */
  const links = Array.from({ length: reader.position < reader.bytes.length ? reader.number() : 0 }, () => ({
    trace: reader.hex(16),
    span: reader.hex(8),
  }));
  if (links.length) for (let index = 0; index < count; index++) samples.link[index] = reader.number();
  // pprof and folded stacks have none.
  const hasTimes = samples.time[count - 1] > header.startMicros;
  return { samples, owners, links, hasTimes };
}
