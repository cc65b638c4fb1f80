// The choice between the live view and a period of the history.

const HOUR_MICROS = 3600e6;

class PeriodChooser {
  #select = /** @type {HTMLSelectElement} */ (byId("period"));
  #ends = ["period-from", "period-to"].map((id) => /** @type {HTMLInputElement} */ (byId(id)));

  /** @param {(change: Partial<View>) => void} choose */
  constructor(choose) {
    const open = (/** @type {Span | null} */ period) => choose({ period, range: null, baseline: null });
    /** @type {HTMLElement} */ (this.#select.parentElement).hidden = false;
    this.#select.onchange = () => {
      const now = Date.now() * 1000,
        hours = Number(this.#select.value);
      open(hours ? [now - hours * HOUR_MICROS, now] : null);
    };
    byId("period-ends").onsubmit = (event) => {
      event.preventDefault();
      const [from, to] = this.#ends.map((input) => 1000 * new Date(input.value).getTime());
      this.#ends[1].setCustomValidity(0 < from && from < to ? "" : "Choose an end that is after the start.");
      if (this.#ends[1].reportValidity()) open([from, to]);
    };
    byId("period-ends").oninput = () => this.#ends[1].setCustomValidity("");
    byId("open-range").onclick = () => open(viewFromUrl().range);
  }

  /** @param {Span | null} period */
  show(period) {
    this.#select.value = period ? "chosen" : "";
    /** @type {HTMLElement} */ (this.#select.parentElement).classList.toggle("set", !!period);
    byId("live").hidden = !!period;
    byId("period-ends").hidden = !period;
    period?.forEach((time, index) => (this.#ends[index].value = formatDate(time).replace(" ", "T")));
  }
}
