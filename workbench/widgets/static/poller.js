// Ask the kernel for a panel's updates, in a front end that drops what a background thread sends.

const PATIENCE_MS = 500;
const QUICK_POLL_MS = 120;
const SLOW_POLL_MS = 1000;
const LOST_POLL_MS = 30_000;

/**
 * A Poller starts when a command gets no update, and stops at the first update that comes unasked. One poll
 * is open at a time, so that none pile up behind a busy cell.
 */
export class Poller {
  #poll;
  #isWatched;
  #neverStops;
  #isPolling = false;
  #isOpen = false;
  #pause = QUICK_POLL_MS;
  #timer = 0;

  /**
   * @param {() => void} poll
   * @param {() => boolean} isWatched
   * @param {boolean} neverStops
   */
  constructor(poll, isWatched, neverStops) {
    this.#poll = poll;
    this.#isWatched = isWatched;
    this.#neverStops = neverStops;
  }

  /** Note that a command has gone out, which Python answers with an update. */
  expect() {
    this.#pause = QUICK_POLL_MS;
    if (this.#isPolling && this.#isOpen) return;
    if (this.#isPolling || this.#neverStops) this.#wait(QUICK_POLL_MS);
    else if (!this.#timer) this.#wait(PATIENCE_MS);
  }

  onPush() {
    if (this.#neverStops) return;
    clearTimeout(this.#timer);
    this.#timer = 0;
    this.#isPolling = false;
  }

  /** @param {boolean} hasNews */
  onAnswer(hasNews) {
    this.#isOpen = false;
    this.#pause = hasNews ? QUICK_POLL_MS : Math.min(SLOW_POLL_MS, 1.3 * this.#pause);
    if (this.#isPolling) this.#wait(this.#pause);
  }

  /** @param {number} ms */
  #wait(ms) {
    clearTimeout(this.#timer);
    this.#timer = window.setTimeout(() => this.#send(), ms);
  }

  #send() {
    this.#timer = 0;
    this.#isPolling = this.#isWatched();
    if (!this.#isPolling) return;
    try {
      this.#poll();
      this.#isOpen = true;
      this.#wait(LOST_POLL_MS);
    } catch {
      this.#isPolling = false; // the kernel has gone
    }
  }
}
