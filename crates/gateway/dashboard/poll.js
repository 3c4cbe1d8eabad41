const EVERY_MS = 1000;

/**
 * Runs `work` about once a second while the page is visible, and never twice at once.
 * @param {() => Promise<void>} work
 * @returns {() => void} runs it as soon as it can
 */
export function poll(work) {
  let timer;
  let busy = false;
  let again = false;

  async function run() {
    clearTimeout(timer);
    again = busy;
    if (busy || document.hidden) return;
    busy = true;
    const began = performance.now();
    try {
      await work();
    } finally {
      busy = false;
      // Backs off from a slow gateway: waits as long as the request took, up to five intervals.
      const took = performance.now() - began;
      timer = setTimeout(run, again ? 0 : Math.max(EVERY_MS - took, Math.min(took, 5 * EVERY_MS)));
    }
  }

  document.addEventListener("visibilitychange", run);
  return run;
}
