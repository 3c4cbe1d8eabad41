// The admin API. Its paths are relative to the page, so a proxy can add a prefix.

import { parseExactly } from "./json.js";
import { key } from "./session.js";

/**
 * @typedef {object} Limit
 * @property {"requests" | "tokens" | "input_tokens" | "output_tokens" | "concurrency"} resource
 * @property {"minute" | "hour" | "day" | null} period
 * @property {number} amount
 * @property {number} used
 * @property {"configuration" | "headers" | "refusals"} source
 * @property {number[]} history the share in use, one a second, ending now
 *
 * @typedef {object} Pool
 * @property {string} id
 * @property {string} name
 * @property {string | null} api_key
 * @property {number} waiting
 * @property {number} in_flight
 * @property {number} wait_seconds
 * @property {{text: string, holding: boolean, limit: number | null} | null} binding
 * @property {"closed" | "open" | "probing"} breaker
 * @property {number} paused_seconds
 * @property {boolean} exhausted
 * @property {boolean} key_rejected
 * @property {boolean} stalled
 * @property {Limit[]} limits
 * @property {{waiting: number[], wait_seconds: number[]}} history
 * @property {number} used_by_others
 * @property {Limit["resource"]} users_by the resource that `users` is ordered by
 * @property {({name: string | null, key: string | null} & Record<Use, number>)[]} users
 *
 * @typedef {"requests" | "tokens" | "input_tokens" | "output_tokens" | "in_flight" | "waiting"} Use
 *
 * @typedef {{read_tokens: number, hit_rate: number, saved_usd: number | null}} PromptCache
 * @typedef {"calls" | "failed" | "retries" | "input_tokens" | "output_tokens" | "usd"} Total
 *
 * @typedef {object} Status
 * @property {string} version
 * @property {number} now
 * @property {number} last_started_at
 * @property {number} missing_gateways
 * @property {{status: "ok" | "degraded" | "catching_up" | "draining", replicas: number, problems?: string[]}} health
 * @property {{name: string, role: "admin" | "viewer", team: string | null} | null} you
 * @property {boolean} records_prompts
 * @property {number} waiting
 * @property {number} in_flight
 * @property {Record<Total, number> & {prompt_cache: PromptCache}} totals
 * @property {number} pool_count
 * @property {Pool[]} pools
 */

const REQUEST_TIMEOUT_MS = 8000;
const DOWNLOAD_TIMEOUT_MS = 120_000;

export class ApiError extends Error {
  /** @param {number} status 0 if there was no reply */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
  get needsKey() {
    return this.status === 401 || this.status === 403;
  }
  get unreachable() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

/** Builds a query string, including the `?`. Unset values are omitted. */
export function query(values) {
  const text = String(new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0)));
  return text && `?${text}`;
}

/** Encodes a name as one path segment. */
export function segment(name) {
  // Browsers resolve dot segments even when they are percent-encoded, and would request another path.
  if (name === "." || name === "..")
    throw new ApiError(400, `A browser cannot address "${name}". Use the command line.`);
  return encodeURIComponent(name);
}

function parse(path, { reply, text }) {
  try {
    return /^(tasks|inbox)/.test(path) ? parseExactly(text) : JSON.parse(text);
  } catch {
    throw new ApiError(reply.status, `The reply was not JSON (HTTP ${reply.status}).`);
  }
}

/** Returns a successful reply with its text, and throws for any other. */
async function exchange(method, path, body, timeoutMs = REQUEST_TIMEOUT_MS) {
  const headers = {};
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  if (body) headers["content-type"] = "application/json";
  let reply, text;
  try {
    const signal = AbortSignal.timeout(timeoutMs);
    reply = await fetch(`tidegate/v1/${path}`, { method, headers, body, signal, cache: "no-store" });
    text = await reply.text();
  } catch {
    throw new ApiError(0, "The gateway did not reply.");
  }
  if (reply.ok) return { reply, text };
  const message = parse(path, { reply, text })?.error?.message?.replace(/^Tidegate: /, "");
  throw new ApiError(reply.status, message ?? `HTTP ${reply.status}`);
}

/**
 * @param {"GET" | "POST" | "DELETE"} method
 * @param {string} path
 * @param {string} [body] JSON
 */
export const send = async (method, path, body) => parse(path, await exchange(method, path, body));

export const get = (path, values = {}) => send("GET", path + query(values));

/** Saves a reply as a file. A plain link would not send the Tidegate key. */
export async function download(path, values, fileName) {
  const { text } = await exchange("GET", path + query(values), undefined, DOWNLOAD_TIMEOUT_MS);
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(new Blob([text])), download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_TIMEOUT_MS);
}
