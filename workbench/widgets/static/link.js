// Keep a page in sync with its Python panel. This is the page's half of panel.py.

import { sendOnControlChannel } from "./control_channel.js";
import { Poller } from "./poller.js";

/**
 * @typedef {Record<string, any>} State
 * @typedef {{ number: number, whole: boolean, set: State, remove: string[] }} Update
 * @typedef {{
 *   get(name: string): any,
 *   on(event: string, handler: (message: Update | { page: string, missed: Update[] }) => void): void,
 *   send(content: object): void,
 *   widget_manager?: any,
 * }} WidgetModel
 */

const SLOW_COMMAND_MS = 700;
const FRESH_S = 300;

/** A Link holds one page's copy of a panel's state, and sends its commands. All views share it. */
export class Link {
  /** @type {State | null} */
  state = null;
  #model;
  #poller;
  #page = Math.random().toString(36).slice(2);
  #number = 0;
  #numSent = 0;
  #hasGap = false;
  #hasControlChannel = false;
  /** @type {Set<() => void>} */
  #views = new Set();
  /** @type {Map<number, { since: number, resolve: () => void }>} */
  #pending = new Map();

  /** @param {WidgetModel} model */
  constructor(model) {
    this.#model = model;
    const poll = () => model.send({ do: "poll", page: this.#page, number: this.#number });
    this.#poller = new Poller(poll, () => this.#views.size > 0, model.get("_always_polls"));
    model.on("msg:custom", (message) => {
      if ("missed" in message) {
        if (message.page !== this.#page) return;
        this.#poller.onAnswer(message.missed.length > 0);
        for (const update of message.missed) this.#receive(update);
      } else {
        this.#poller.onPush();
        this.#receive(message);
      }
    });
  }

  /**
   * Return a notice if a command is overdue, or else "". Without the side channel, a kernel takes no
   * commands while a cell runs, though it still sends updates.
   */
  get waiting() {
    if (![...this.#pending.values()].some(({ since }) => Date.now() - since >= SLOW_COMMAND_MS)) return "";
    return this.#hasControlChannel ? "Working…" : "Waiting for the running cell…";
  }

  /**
   * Call `draw` after every update. Return a function that unsubscribes.
   * @param {() => void} draw
   */
  watch(draw) {
    const leave = () => {
      try {
        this.post({ do: "watch", watching: false });
      } catch {
        // The kernel has gone first.
      }
    };
    addEventListener("pagehide", leave);
    this.#views.add(draw);
    this.#announce();
    // An old first state is from a saved notebook, whose static copy knows better.
    const first = this.#model.get("_first_state");
    if (Math.abs(Date.now() / 1000 - first?.time) < FRESH_S) this.state ??= first.state;
    if (this.state) draw();
    return () => {
      removeEventListener("pagehide", leave);
      this.#views.delete(draw);
      if (!this.#views.size) this.#announce();
    };
  }

  /**
   * Send a command. The promise resolves once Python has handled it.
   * @param {object} command
   * @returns {Promise<void>}
   */
  send(command) {
    const serial = this.post(command);
    setTimeout(() => this.#pending.has(serial) && this.#draw(), SLOW_COMMAND_MS + 20);
    return new Promise((resolve) => this.#pending.set(serial, { since: Date.now(), resolve }));
  }

  /**
   * Send a command without waiting for it, and return its serial number.
   * @param {object} command
   */
  post(command) {
    const message = { ...command, page: this.#page, serial: this.#numSent++ };
    this.#model.send(message);
    this.#hasControlChannel = sendOnControlChannel(this.#model, message);
    this.#poller.expect();
    return message.serial;
  }

  /** Report whether this page has a view. Python responds with the whole state. */
  #announce() {
    this.post({ do: "watch", watching: this.#views.size > 0 });
  }

  /** @param {Update} update */
  #receive(update) {
    if (update.number <= this.#number) return; // it came both ways
    if (!update.whole && (!this.#number || update.number !== this.#number + 1)) {
      if (!this.#hasGap) this.#announce();
      this.#hasGap = true;
      return;
    }
    const state = { ...(update.whole ? {} : this.state), ...update.set };
    for (const key of update.remove) delete state[key];
    this.state = state;
    this.#number = update.number;
    this.#hasGap = false;
    for (const [serial, { resolve }] of this.#pending) {
      if (serial > (state.handled[this.#page] ?? -1)) break;
      resolve();
      this.#pending.delete(serial);
    }
    this.#draw();
  }

  #draw() {
    if (this.state) for (const draw of this.#views) draw();
  }
}
