// The samples over time, on which ranges are dragged.

const AXIS_HEIGHT = 16;
const BAR_PITCH = 6;
/** Fewer samples than this in a bar would show the sampling rate, not the load. */
const SAMPLES_PER_BAR = 8;
const TICK_MILLIS = [1, 2, 5, 10, 20, 50, 100, 200, 500].concat(
  [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400].map(
    (seconds) => seconds * 1000,
  ),
);

class Timeline {
  /** @type {{query: Query, span: Span, range: Span | null, baseline: Span | null} | undefined} */
  #scene;
  #bars = new Float64Array(0);
  /**
   * What dragging sets during a comparison.
   * @type {"range" | "baseline"}
   */
  #side = "range";
  /** @type {{side: "range" | "baseline", x: number, span: Span | null} | undefined} */
  #drag;
  #canvas = byId("timeline");

  /** @param {(change: Partial<View>) => void} choose */
  constructor(choose) {
    this.choose = choose;
    const canvas = this.#canvas;
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#drag = { side: event.shiftKey ? "baseline" : this.#side, x: event.offsetX, span: null };
    };
    canvas.onpointermove = (event) => this.#dragTo(event.offsetX);
    canvas.onpointerup = () => this.#drop();
    canvas.onpointercancel = () => (this.#drag = undefined);
    canvas.onkeydown = (event) => this.#press(event);
    byId("set-baseline").onclick = () => this.#setSide("baseline");
    byId("set-range").onclick = () => this.#setSide("range");
    byId("compare").onclick = () => this.toggleComparison();
    new ResizeObserver(() => this.#count()).observe(canvas);
  }

  /** @param {Query} query @param {Span} span @param {View} view */
  show(query, span, { range, baseline }) {
    const isSameData = this.#scene?.query === query;
    this.#scene = { query, span, range, baseline };
    byId("sides").hidden = !baseline;
    setPressed("compare", !!baseline);
    this.#setSide(baseline ? this.#side : "range");
    if (isSameData) this.#paint();
    else this.#count();
  }

  /**
   * Starts from the chosen range as the baseline, or else from the two halves of the chosen samples.
   * Of a level, it compares the first reading in the range with the last.
   */
  toggleComparison() {
    if (!this.#scene) return;
    const { query, span, range, baseline } = this.#scene;
    if (baseline) return this.choose({ baseline: null, range: null });
    const moments = LEVELS.has(query.type) ? readingsOf({ ...query, span: range }).map(([moment]) => moment) : [];
    if (moments.length) {
      /** @param {number} moment */
      const around = (moment) => wholeMillis(moment - 1000, moment + 1000);
      return this.choose({ baseline: around(moments[0]), range: around(moments[moments.length - 1]) });
    }
    // What the filters leave may have run for only a part of the time.
    let [start, end] = [span[1], span[0]];
    eachSample(query, ({ samples: { time } }) => (sample) => {
      start = Math.min(start, time[sample] - 500);
      end = Math.max(end, time[sample] + 1000);
    });
    if (start >= end) return;
    const [from, to] = range ?? [start, (start + end) / 2];
    const rest = end - to >= from - start ? wholeMillis(to, end) : wholeMillis(start, from);
    this.choose({ baseline: wholeMillis(from, to), range: rest });
  }

  /** @param {"range" | "baseline"} side */
  #setSide(side) {
    this.#side = side;
    setPressed("set-baseline", side === "baseline");
    setPressed("set-range", side === "range");
  }

  /** @param {number} x */
  #dragTo(x) {
    if (!this.#drag || !this.#scene) return;
    const [start, end] = this.#scene.span,
      width = this.#canvas.clientWidth;
    const [from, to] = [Math.min(x, this.#drag.x), Math.max(x, this.#drag.x)].map((edge) => {
      return start + ((end - start) * Math.max(0, Math.min(width, edge))) / width;
    });
    this.#drag.span = Math.abs(x - this.#drag.x) > 3 ? wholeMillis(from, to) : null;
    this.#paint();
  }

  /** A click with no drag clears the range. */
  #drop() {
    const drag = this.#drag;
    this.#drag = undefined;
    if (drag) this.choose({ [drag.side]: drag.span });
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const direction = ["ArrowLeft", "", "ArrowRight"].indexOf(event.key) - 1;
    if (!this.#scene || Math.abs(direction) !== 1 || event.altKey) return;
    event.preventDefault();
    const [start, end] = this.#scene.span,
      step = (end - start) / 40,
      old = this.#scene[this.#side];
    const [from, to] = old ?? [start, start + 10 * step];
    const shift = old
      ? Math.max(event.shiftKey ? from + step - to : start - from, Math.min(end - to, direction * step))
      : 0;
    this.choose({ [this.#side]: wholeMillis(event.shiftKey ? from : from + shift, to + shift) });
  }

  #count() {
    if (!this.#scene) return;
    const {
      query,
      span: [start, end],
    } = this.#scene;
    if (LEVELS.has(query.type)) {
      this.#bars = barsOfLevel(readingsOf(query), [start, end], Math.ceil(this.#canvas.clientWidth / BAR_PITCH));
      return this.#paint();
    }
    let samples = 0;
    eachSample(query, () => () => samples++);
    const count = Math.ceil(
      Math.min(this.#canvas.clientWidth / BAR_PITCH, Math.max(24, samples / SAMPLES_PER_BAR)),
    );
    const bars = (this.#bars = new Float64Array(count));
    eachSample(query, ({ samples: { time, value } }) => (sample) => {
      bars[Math.min(count - 1, Math.floor(((time[sample] - start) / (end - start)) * count))] +=
        value[sample];
    });
    this.#paint();
  }

  #paint() {
    if (!this.#scene) return;
    const scene = { ...this.#scene };
    if (this.#drag) scene[this.#drag.side] = this.#drag.span;
    const { span, range, baseline } = scene;
    const { clientWidth: width, clientHeight } = this.#canvas,
      height = clientHeight - AXIS_HEIGHT;
    const context = freshContext(this.#canvas, width, clientHeight, 11);
    const xOf = (/** @type {number} */ time) => ((time - span[0]) / (span[1] - span[0])) * width;
    const pitch = width / this.#bars.length,
      tallest = Math.max(...this.#bars),
      bars = new Path2D();
    this.#bars.forEach((value, index) => {
      if (value) bars.rect(index * pitch, height, pitch - 1, -Math.max(1, (value / tallest) * (height - 3)));
    });
    context.fillStyle = themeColour("--bar");
    context.fill(bars);
    for (const [chosen, colour] of /** @type {const} */ ([
      [baseline, "--baseline"],
      [range, "--accent"],
    ])) {
      if (!chosen) continue;
      const [left, right] = chosen.map(xOf);
      context.fillStyle = themeColour(colour);
      context.fillRect(left, 0, 1.5, height);
      context.fillRect(right - 1.5, 0, 1.5, height);
      context.globalAlpha = 0.2;
      context.fillRect(left, 0, right - left, height);
      context.globalAlpha = 1;
    }
    context.fillStyle = themeColour("--faint");
    const tick = 1000 * (TICK_MILLIS.find((millis) => xOf(span[0] + millis * 1000) > 110) ?? Infinity);
    const clock = (/** @type {number} */ time, /** @type {number} */ decimals) =>
      span[1] - span[0] > 12 * 3600e6 ? formatDate(time).slice(5, -3) : formatClock(time, decimals);
    const decimals = Math.max(0, Math.ceil(6 - Math.log10(tick)));
    for (
      let time = Math.ceil(span[0] / tick) * tick;
      xOf(time) < width - 70 && time < 2 ** 53;
      time += tick
    ) {
      context.fillRect(xOf(time), height + 2, 1, 5);
      context.fillText(clock(time, decimals), xOf(time) + 4, height + AXIS_HEIGHT / 2 + 1);
    }
    const describe = (/** @type {Span | null} */ span) =>
      span
        ? `${span.map((time) => clock(time, decimals + 1)).join(" – ")} (${formatLength(span)})`
        : "all";
    byId("range").textContent = baseline
      ? `Baseline: ${describe(baseline)}, compared with ${describe(range)}`
      : range
        ? `${describe(range)}. Click to show all again.`
        : LEVELS.has(scene.query.type)
          ? "Drag on the timeline to see the last reading in a range"
          : "Drag on the timeline to choose a range";
  }
}

/**
 * Each bar has the reading that holds at its end. One that no other follows, as of a process that has ended, holds no longer.
 * @param {[number, number][]} readings
 * @param {Span} span
 * @param {number} count
 */
function barsOfLevel(readings, [start, end], count) {
  const bars = new Float64Array(count);
  const barOf = (/** @type {number} */ time) => Math.min(count - 1, Math.floor(((time - start) / (end - start)) * count));
  readings.forEach(([moment, sum], index) => bars.fill(sum, barOf(moment), barOf(readings[index + 1]?.[0] ?? moment) + 1));
  return bars;
}

/**
 * As the URL keeps them.
 * @param {number} from
 * @param {number} to
 * @returns {Span}
 */
function wholeMillis(from, to) {
  const start = Math.round(from / 1000);
  return [start * 1000, Math.max(start + 1, Math.round(to / 1000)) * 1000];
}
