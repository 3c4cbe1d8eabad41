// Sends decisions on inbox items. Asks for confirmation first if a decision can repeat or undo an effect.

import { get, segment, send } from "./api.js";
import { readAnswer } from "./answers.js";
import { confirm, toast } from "./dialogs.js";
import { counted } from "./format.js";
import { stringify, withValue } from "./json.js";
import { signature } from "./session.js";

const MAX_BULK_ITEMS = 10_000;
const CONCURRENCY = 4;
const EXAMPLES = 3;

export const showRun = (id) => get(`tasks/${segment(id)}`);

/** The confirmation to show before `choice`, if it needs one. */
async function confirmationFor(item, choice, answer) {
  if (choice === "abort") {
    const { on_cancel } = await showRun(item.run);
    return { title: `Abort ${item.run}?`, text: `The run fails.\n${on_cancel ?? ""}`, action: "Abort run" };
  }
  if (choice === "retry" && item.reason === "in_doubt") {
    const text = `"${item.step}" will run again. If it did take effect, it happens twice.`;
    return { title: "Are you sure that it did not happen?", text, action: "Run it again" };
  }
  if (choice === "skip" && item.warning)
    return { title: "Skipping can repeat or undo an effect", text: item.warning, action: "Skip anyway" };
  if (answer?.isText && item.reason === "question" && !item.schema) {
    const text = 'This question has no type. A task that expects true or false takes any text for a yes, even "no".';
    return { title: "Send this as text?", text, action: "Send as text" };
  }
}

function post(item, choice, signed, json) {
  const fields = { run: item.run, step: item.step, entry: item.entry, choice, ...signed };
  return send("POST", "inbox", json === undefined ? stringify(fields) : withValue(fields, json));
}

/**
 * @param {{why: string, value: string}} draft
 * @returns {Promise<{waiting_for_worker: boolean} | null>} null if the user cancelled
 */
export async function decide(item, choice, draft, status) {
  if (choice !== "answer" && draft.value.trim())
    throw new Error("You have typed an answer. Send it, or clear it before you choose something else.");
  const answer = choice === "answer" ? readAnswer(draft.value, item.schema) : undefined;
  const confirmation = await confirmationFor(item, choice, answer);
  if (confirmation && !(await confirm({ ...confirmation, danger: true }))) return null;
  return post(item, choice, signature(status, draft.why), answer?.json);
}

async function consequences(items, action) {
  if (action === "Retry") return ["They go on with the code that their workers have now."];
  if (action === "Skip") {
    const warnings = [...new Set(items.map((item) => item.warning).filter(Boolean))];
    return warnings.length ? warnings : ["They keep their recorded results, and go on with the new code."];
  }
  const runs = await Promise.all(items.slice(0, EXAMPLES + 1).map((item) => showRun(item.run)));
  return runs.map((run) => `${run.id}\n${run.on_cancel ?? ""}`);
}

/**
 * Applies to every item that matches, also those that are not shown.
 * @param {"Retry" | "Skip" | "Cancel"} action
 */
export async function decideAll(filter, action, status) {
  const choice = action === "Cancel" ? "abort" : action.toLowerCase();
  const found = (await get("inbox", { ...filter, limit: MAX_BULK_ITEMS })).items;
  const items = found.filter((item) => item.choices.includes(choice));
  const lines = await consequences(items, action);
  const agreed = await confirm({
    title: `${action} ${counted(new Set(items.map((item) => item.run)).size, "run")}?`,
    text: [...lines.slice(0, EXAMPLES), ...(lines.length > EXAMPLES ? ["There are more like these."] : [])].join("\n\n"),
    action: `${action} them`,
    danger: action !== "Retry",
    askWhy: true,
    askName: !status.you,
  });
  if (!agreed) return;
  const signed = signature(status, agreed.why);
  const cancel = (item) => send("POST", `tasks/${segment(item.run)}/cancel`, JSON.stringify(signed));
  const queue = items.values();
  const refusals = [];
  async function work() {
    for (const item of queue)
      await (action === "Cancel" ? cancel(item) : post(item, choice, signed)).catch((error) => refusals.push(error));
  }
  await Promise.all(Array.from({ length: CONCURRENCY }, work));
  if (refusals.length) toast(`${refusals.length} of ${items.length} were refused: ${refusals[0].message}`, "bad");
  else toast(`Decided ${counted(items.length, "item")}.`);
}
