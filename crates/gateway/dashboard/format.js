// Formats numbers, times and names for display.

const numbers = (options) => new Intl.NumberFormat("en-US", options).format;
const short = numbers({ notation: "compact", maximumSignificantDigits: 3 });
const cents = numbers({ style: "currency", currency: "USD" });
const precise = numbers({ style: "currency", currency: "USD", maximumFractionDigits: 4 });
const fractions = numbers({ style: "currency", currency: "USD", maximumSignificantDigits: 2 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const day = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

export const NONE = "–";
export const whole = numbers({ maximumFractionDigits: 0 });
export const compact = (value) => (value < 10_000 ? whole(value) : short(value));
export const percent = (share) => `${Math.round(share * 100)}%`;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const words = (name) => capital(name.replaceAll("_", " "));
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Small amounts keep more digits, since rounded to cents they would not add up to their total. */
export function usd(value) {
  if (value == null) return NONE;
  const size = Math.abs(value);
  return (size >= 100 || size === 0 ? cents : size >= 0.001 ? precise : fractions)(Number(value));
}

/**
 * The hit rate, then any dollars saved or lost. Null if no prompt cache was read or paid for.
 * @param {import("./api.js").PromptCache | null} cache
 */
export function promptCache(cache) {
  if (!cache?.read_tokens && !cache?.saved_usd) return null;
  const { hit_rate: rate, saved_usd: saved } = cache;
  return saved ? [percent(rate), saved > 0 ? `saved ${usd(saved)}` : `cost ${usd(-saved)} extra`] : [percent(rate)];
}

export function duration(seconds) {
  if (seconds < 0.0005) return "0 s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 9.95) return `${Number(seconds).toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export const ago = (at, now) => (now - at < 10 ? "just now" : `${duration(now - at)} ago`);

/** The local time, with the date unless it is today. */
export function moment(at) {
  const date = new Date(at * 1000);
  if (Number.isNaN(date.getTime())) return "the far future";
  const today = date.toDateString() === new Date().toDateString();
  return today ? timeOfDay.format(date) : `${day.format(date)} ${timeOfDay.format(date)}`;
}

/** @param {import("./api.js").Limit} limit */
export function limitName({ resource, period }) {
  return resource === "concurrency" ? "Calls at once" : words(resource) + (period ? ` per ${period}` : "");
}
