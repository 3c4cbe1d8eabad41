// Lists that keep their rows in place while a person is using them.

import { isSelected } from "./dom.js";

let usesTouch = matchMedia("(hover: none)").matches;
addEventListener("pointerdown", (event) => (usesTouch = event.pointerType !== "mouse"), { capture: true });

/** Whether a person is pointing at, tabbing through, selecting or reading in the element with this id. */
export function inUse(id) {
  const element = document.getElementById(id);
  if (!element) return false;
  // On a touch screen, :hover sticks to whatever was touched last.
  const pointedAt = !usesTouch && element.matches(":hover");
  return pointedAt || isSelected(element) || element.querySelector(":focus-visible, details[open]") !== null;
}

/** A finger gives no warning before it lands, so on a touch screen any list in view may be about to be tapped. */
function mayBeTapped(id) {
  const box = usesTouch && document.getElementById(id)?.getBoundingClientRect();
  return Boolean(box) && box.top < innerHeight && box.bottom > 0;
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
  /** Whether the rows differ from the fresh ones, in which they are or in their order. */
  isHeld = false;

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
    if (!this.rows?.length || !(inUse(this.id) || mayBeTapped(this.id))) return this.catchUp();
    const { kept, added } = merge(this.rows, fresh, this.keyOf);
    this.rows = this.newestFirst ? kept : [...kept, ...added];
    const isInPlace = (row, index) => this.keyOf(row) === this.keyOf(fresh[index]);
    this.isHeld = this.rows.length !== fresh.length || !this.rows.every(isInPlace);
  }

  catchUp() {
    this.rows = this.fresh;
    this.isHeld = false;
  }
}
