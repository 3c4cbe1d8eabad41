// Ranges of days in UTC, and the periods that a chart divides them into. A day is written as 2027-01-31.

const DAY_MS = 86_400_000;
const MAX_DAYS_BY_HOUR = 2;
const MAX_DAYS_BY_DAY = 100;
/** A longer range is charted by its last months only. */
const MAX_MONTHS = 120;

const dayOf = (ms) => new Date(ms).toISOString().slice(0, 10);
export const isDay = (text) => /^2\d{3}-\d\d-\d\d$/.test(text) && !Number.isNaN(Date.parse(text));

/** The usual ranges, by their names. `now` is in seconds. */
export function presets(now) {
  const date = new Date(now * 1000);
  const inMonth = (offset, day) => dayOf(Date.UTC(date.getUTCFullYear(), date.getUTCMonth() + offset, day));
  const until = dayOf(date);
  return {
    Today: { since: until, until },
    "This month": { since: inMonth(0, 1), until },
    "Last month": { since: inMonth(-1, 1), until: inMonth(0, 0) },
    "All months": { since: inMonth(-13, 1), until },
  };
}

/** The days of a month or of a day, as the usage report names them. */
export function rangeOf(period) {
  if (isDay(period)) return { since: period, until: period };
  const [year, month] = period.split("-").map(Number);
  return { since: `${period}-01`, until: dayOf(Date.UTC(year, month, 0)) };
}

/** Chooses the report's column for a chart of this range, and lists that column's values, oldest first. */
export function divide({ since, until }) {
  const [start, end] = [new Date(since), new Date(until)];
  const days = (end - start) / DAY_MS + 1;
  const list = (length, name) => Array.from({ length }, (_, index) => name(index));
  if (days <= MAX_DAYS_BY_HOUR) {
    const hour = (index) => `${new Date(+start + (index * DAY_MS) / 24).toISOString().slice(0, 16)}Z`;
    return { column: "hour", periods: list(24 * days, hour) };
  }
  if (days <= MAX_DAYS_BY_DAY) return { column: "day", periods: list(days, (index) => dayOf(+start + index * DAY_MS)) };
  const [year, month] = [end.getUTCFullYear(), end.getUTCMonth()];
  const count = Math.min(12 * (year - start.getUTCFullYear()) + month - start.getUTCMonth() + 1, MAX_MONTHS);
  return {
    column: "month",
    periods: list(count, (index) => dayOf(Date.UTC(year, month - count + 1 + index)).slice(0, 7)),
  };
}
