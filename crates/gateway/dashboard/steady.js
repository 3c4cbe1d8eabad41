// Lists that keep their rows in place while a person is using them.

import { isSelected } from "./dom.js";

/** Whether a person is pointing at, tabbing through, selecting or reading in the element with this id. */
export function inUse(id) {
  const element = document.getElementById(id);
  if (!element) return false;
  // On a touch screen, :hover sticks to whatever was touched last.
  const pointedAt = matchMedia("(hover: hover)").matches && element.matches(":hover");
  return pointedAt || isSelected(element) || element.querySelector(":focus-visible, details[open]") !== null;
}

/**
 * The rows of `shown` in their order, with their values from `fresh`. Rows missing from `fresh` are marked `gone`.
 * @template Row
 * @param {Row[]} shown
 * @param {Row[]} fresh
 * @param {(row: Row) => unknown} keyOf
 * @returns {{kept: (Row & {gone?: boolean})[], added: Row[]}}
 */
export function merge(shown, fresh, keyOf) {
  const unseen = new Map(fresh.map((row) => [keyOf(row), row]));
  const kept = shown.map((row) => {
    const update = unseen.get(keyOf(row));
    unseen.delete(keyOf(row));
    return update ?? { ...row, gone: true };
  });
  return { kept, added: [...unseen.values()] };
}

/** @template Row */
export class SteadyList {
  /** @type {(Row & {gone?: boolean})[] | undefined} */
  rows;
  /** How many new rows are kept back. */
  withheld = 0;

  /**
   * @param {string} id of the element that shows the rows
   * @param {(row: Row) => unknown} keyOf
   * @param {{newestFirst?: boolean}} [options] new rows would push the others down, so they are kept back
   */
  constructor(id, keyOf, { newestFirst = false } = {}) {
    Object.assign(this, { id, keyOf, newestFirst });
  }

  /** @param {Row[]} fresh */
  update(fresh) {
    this.fresh = fresh;
    if (!this.rows?.length || !inUse(this.id)) return this.catchUp();
    const { kept, added } = merge(this.rows, fresh, this.keyOf);
    this.rows = this.newestFirst ? kept : [...kept, ...added];
    this.withheld = this.newestFirst ? added.length : 0;
  }

  catchUp() {
    this.rows = this.fresh;
    this.withheld = 0;
  }
}
