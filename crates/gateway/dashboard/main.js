// The dashboard's entry point. Selects the view from the URL, and keeps it refreshed.

import { agents } from "./agents.js";
import { get } from "./api.js";
import { calls } from "./calls.js";
import { h, patch } from "./dom.js";
import { capital } from "./format.js";
import { inbox } from "./inbox.js";
import { drafts } from "./items.js";
import { overview } from "./overview.js";
import { poll } from "./poll.js";
import { run } from "./run.js";
import { isConfined, key } from "./session.js";
import { shell, troubleNotice } from "./shell.js";
import { signInForm } from "./signin.js";
import { spend } from "./spend.js";
import { tasks } from "./tasks.js";
import { href, loading } from "./widgets.js";

/**
 * @typedef {import("./api.js").Status} Status
 *
 * @typedef {object} Page what a view can ask of the page
 * @property {URLSearchParams} params
 * @property {() => void} draw shows what has been loaded
 * @property {() => void} refresh reloads the data
 * @property {(hash: string) => void} go
 *
 * @typedef {object} View
 * @property {string} title
 * @property {string} [tab] the tab to highlight, if the view has none of its own
 * @property {number} [inboxCount] if it has loaded that itself
 * @property {object} [statusQuery] if it needs the pools
 * @property {(status: Status) => Promise<void>} load
 * @property {(status: Status) => import("./dom.js").Child} render
 *
 * @typedef {(page: Page) => View} ViewMaker
 */

/** @type {Record<string, ViewMaker>} */
const VIEWS = { overview, spend, agents, calls, tasks, run, inbox };
const TASK_VIEWS = ["tasks", "run", "inbox"];
const COUNT_EVERY_MS = 5000;

/** @type {View} */
let view;
/** @type {Status | undefined} */
let status;
/** Non-null while the sign-in form is shown: why the last Tidegate key was refused, or an empty string. */
let refusal = null;
let name, place, trouble, loadedAt;

let inboxCount;
let countedAt = -Infinity;

const refresh = poll(load);

/** Counting can be slow on Temporal, so it runs infrequently and in the background. */
async function countInbox() {
  if (view.inboxCount !== undefined) [inboxCount, countedAt] = [view.inboxCount, performance.now()];
  if (performance.now() - countedAt < COUNT_EVERY_MS) return;
  countedAt = performance.now();
  inboxCount = (await get("inbox", { limit: 10 }).catch(() => ({}))).count;
}

async function load() {
  if (refusal !== null && !key.get()) return;
  const loading = view;
  let isKeyGood = false;
  try {
    const fresh = await get("status", loading.statusQuery ?? { limit: 1, history: "false" });
    isKeyGood = true;
    if (isConfined(fresh) && TASK_VIEWS.includes(name)) return location.replace(href("overview"));
    await loading.load(fresh);
    if (loading !== view) return;
    [status, loadedAt, trouble, refusal] = [fresh, fresh.now, null, null];
    if (!isConfined(status)) countInbox();
  } catch (error) {
    if (loading !== view) return;
    // A report for another team is refused too, and must not sign out a key that is good.
    if (error.needsKey && !(error.status === 403 && isKeyGood))
      return askForKey(key.get() || error.status === 403 ? capital(error.message) : "");
    trouble = error;
    if (isKeyGood) refusal = null;
  }
  draw();
}

function askForKey(why) {
  key.set("");
  [refusal, status, trouble, inboxCount] = [why, undefined, null, undefined];
  drafts.clear();
  // A new view, so that nothing loaded with the old key is kept.
  route();
  document.getElementById("key").select();
}

function signIn(text) {
  key.set(text);
  [refusal, trouble] = ["", null];
  draw();
  refresh();
}

function draw() {
  const locked = refusal !== null;
  const content = locked
    ? signInForm(refusal, Boolean(key.get()) && !trouble, signIn)
    : h("div.stack", { key: place }, status ? view.render(status) : !trouble && loading());
  const tab = locked ? null : (view.tab ?? name);
  const signOut = () => askForKey("");
  patch(document.getElementById("app"), shell({ tab, status, inboxCount, trouble, signOut }, content));
  patch(document.getElementById("trouble"), [troubleNotice(status, trouble, loadedAt)]);
  document.title = `${locked ? "Sign in" : view.title} · Tidegate`;
}

function route() {
  const [, path, search] = location.hash.match(/^#\/(\w*)\??(.*)/) ?? [];
  const params = new URLSearchParams(search);
  const before = place;
  name = Object.hasOwn(VIEWS, path) ? path : "overview";
  // Filters are not part of `place`, so changing one does not move the focus away from its control.
  place = `${name} ${params.get("id")}`;
  view = VIEWS[name]({ params, draw, refresh, go: (hash) => (location.hash = hash) });
  loadedAt = null;
  draw();
  if (before && before !== place) {
    document.querySelector("h1")?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  refresh();
}

addEventListener("hashchange", route);
route();
