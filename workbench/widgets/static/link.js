/**
 * @typedef {Record<string, any>} State
 * @typedef {{ number: number, whole: boolean, set: State, remove: string[] }} Update
 * @typedef {{
 *   get(name: string): any,
 *   on(event: string, handler: (update: Update) => void): void,
 *   send(content: object): void,
 * }} WidgetModel
 */

const PATIENCE_MS = 700;

/** One page's copy of a panel's state. All views of the panel share it. */
export class Link {
  /** @type {State | null} */
  state = null;
  #model;
  #page = Math.random().toString(36).slice(2);
  #number = 0;
  #numSent = 0;
  #hasGap = false;
  /** @type {Set<() => void>} */
  #views = new Set();
  /** @type {Map<string, { since: number, resolve: () => void }>} */
  #pending = new Map();

  /** @param {WidgetModel} model */
  constructor(model) {
    this.#model = model;
    model.on("msg:custom", (update) => this.#receive(update));
  }

  /** A kernel takes no commands while a cell runs, though it still sends updates. */
  get isWaiting() {
    return [...this.#pending.values()].some(({ since }) => Date.now() - since >= PATIENCE_MS);
  }

  /**
   * Calls `draw` whenever there is something new. Returns the function that ends that.
   * @param {() => void} draw
   */
  watch(draw) {
    this.#views.add(draw);
    this.#announce();
    if (this.state) draw();
    return () => {
      this.#views.delete(draw);
      if (!this.#views.size) this.#announce();
    };
  }

  /**
   * Resolves once Python has obeyed the command.
   * @param {object} command
   * @returns {Promise<void>}
   */
  send(command) {
    const id = `${this.#page}-${this.#numSent++}`;
    this.#model.send({ ...command, id });
    setTimeout(() => this.#draw(), PATIENCE_MS + 20);
    return new Promise((resolve) => this.#pending.set(id, { since: Date.now(), resolve }));
  }

  /** Python answers with the whole state. */
  #announce() {
    this.#model.send({ do: "watch", page: this.#page, watching: this.#views.size > 0 });
  }

  /** @param {Update} update */
  #receive(update) {
    if (!update.whole && (!this.state || update.number !== this.#number + 1)) {
      if (!this.#hasGap) this.#announce();
      this.#hasGap = true;
      return;
    }
    const state = { ...(update.whole ? {} : this.state), ...update.set };
    for (const key of update.remove) delete state[key];
    this.state = state;
    this.#number = update.number;
    this.#hasGap = false;
    // Commands are obeyed in order, so one acknowledgement covers all before it.
    const ids = [...this.#pending.keys()];
    for (const id of ids.slice(0, ids.findLastIndex((id) => state.acknowledged.includes(id)) + 1)) {
      this.#pending.get(id)?.resolve();
      this.#pending.delete(id);
    }
    this.#draw();
  }

  #draw() {
    if (this.state) for (const draw of this.#views) draw();
  }
}
