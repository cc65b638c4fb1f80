// Where the profiles come from: the page itself, or the agent.

const POLL_MILLIS = 1000;
/** An agent that is stopped still has its connections accepted, so only a time limit notices it. */
const ANSWER_MILLIS = 4000;

/** @param {string} base64 */
function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const letters = atob(base64),
    bytes = new Uint8Array(letters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = letters.charCodeAt(index);
  return bytes;
}

/** @param {string} frames */
async function embeddedDataset(frames) {
  const data = byId("stacktap-data");
  const packs = (data.textContent ?? "").trim().split("\n").map(bytesOf).map(inflateAndUnpack);
  return new Dataset(await Promise.all(packs), data.dataset.mode ?? "", frames);
}

/** Keeps a dataset equal to the agent's window, and fetches each profile once. */
class LiveSource {
  dataset = new Dataset([], "live", "");
  /** While the history is shown in its place. */
  isSuspended = false;
  #isPaused = false;
  #failure = "";
  /** The number of the next profile to fetch. */
  #next = 0;
  /** Packs that have left the window, but whose nodes are still in the tree. */
  #departed = 0;
  /** @type {WeakMap<Pack, number>} */
  #numbers = new WeakMap();

  /** @param {(dataset: Dataset) => void} onChange */
  async follow(onChange) {
    byId("live").onclick = () => {
      this.#isPaused = !this.#isPaused;
      this.#showState();
    };
    for (onChange(this.dataset); ; await new Promise((resolve) => setTimeout(resolve, POLL_MILLIS))) {
      if (this.#isPaused || this.isSuspended || document.hidden) continue;
      try {
        if (await this.#catchUp()) onChange(this.dataset);
        this.#failure = "";
      } catch (error) {
        this.#failure = error instanceof Refusal ? error.message : "Stale: the agent does not answer";
      }
      this.#showState();
    }
  }

  #showState() {
    const button = byId("live");
    button.textContent = this.#isPaused ? "Paused" : this.#failure || "Live";
    button.className = this.#isPaused ? "" : this.#failure ? "failed" : "running";
  }

  /** Changes the dataset in one step at the end, and says whether it did. */
  async #catchUp() {
    /** @type {Pack[]} */
    const arrived = [];
    let next = this.#next,
      oldest = 0;
    for (let end = Infinity; next < end;) {
      const patience = new AbortController();
      setTimeout(() => patience.abort(), ANSWER_MILLIS);
      const response = await askAgent(`profiles?from=${next}`, patience.signal);
      [oldest, next, end] = ["oldest", "first", "end"].map((name) =>
        Number(response.headers.get(`stacktap-${name}`)),
      );
      const body = new DataView(await response.arrayBuffer());
      for (let position = 0; position < body.byteLength;) {
        const length = body.getUint32(position, true);
        const pack = await inflateAndUnpack(new Uint8Array(body.buffer, position + 4, length));
        this.#numbers.set(pack, next++);
        arrived.push(pack);
        position += 4 + length;
      }
    }
    if (this.#isPaused) return false;
    this.#next = next;
    const kept = this.dataset.packs.filter((pack) => {
      const number = this.#numbers.get(pack) ?? 0;
      return number >= oldest && number < next;
    });
    const departed = this.dataset.packs.length - kept.length;
    this.dataset.packs = kept;
    this.#departed += departed;
    if (this.#departed > kept.length)
      [this.dataset, this.#departed] = [new Dataset(kept, "live", this.dataset.frames), 0];
    for (const pack of arrived) this.dataset.add(pack);
    return departed + arrived.length > 0;
  }
}

class Refusal extends Error {}

/** @param {Span} period @param {AbortSignal} signal @param {string} frames */
async function datasetOfHistory(period, signal, frames) {
  const [from, to] = period.map((micros) => new Date(micros / 1000).toISOString());
  const response = await askAgent(`history?from=${from}&to=${to}`, signal);
  const dataset = new Dataset([await inflateAndUnpack(new Uint8Array(await response.arrayBuffer()))], "single", frames);
  dataset.stride = Number(response.headers.get("stacktap-stride"));
  return dataset;
}

/** @param {string} path @param {AbortSignal} signal */
async function askAgent(path, signal) {
  const headers = { authorization: `Bearer ${new URLSearchParams(location.search).get("token")}` };
  const response = await fetch(path, { headers, signal });
  if (response.status === 401) throw new Refusal("The token has changed. Open the URL in the agent's log.");
  if (!response.ok) throw new Error(await response.text());
  if (response.headers.get("stacktap-version") !== PACK_VERSION)
    throw new Refusal("The agent was upgraded. Reload this page.");
  return response;
}
