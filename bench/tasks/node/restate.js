// Serves the benchmark's task to a Restate server, and drives it: `node restate.js PORT ADMIN INGRESS AT_ONCE SECONDS`.
import http2 from "node:http2";
import { createEndpointHandler, service } from "@restatedev/restate-sdk";

const [port, admin, ingress, atOnce, seconds] = process.argv.slice(2).map(Number);

async function count(ctx, number) {
  for (let step = 0; step < 10; step++) number = await ctx.run(`${step}`, () => number + 1);
  return number;
}

async function post(port, path, body) {
  const headers = { "content-type": "application/json" };
  const reply = await fetch(`http://127.0.0.1:${port}/${path}`, { method: "POST", headers, body: JSON.stringify(body) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

async function patiently(attempt) {
  for (let tries = 0; ; tries++) {
    try {
      return await attempt();
    } catch (error) {
      if (tries === 100) throw error;
      await new Promise((resolve) => setTimeout(resolve, 200));
    }
  }
}

async function stepsPerSecond(seconds) {
  const began = performance.now();
  const lane = async () => {
    let steps = 0;
    while (performance.now() - began < seconds * 1000) steps = await post(ingress, "bench/count", steps);
    return steps;
  };
  const steps = await Promise.all(Array.from({ length: atOnce }, lane));
  return (steps.reduce((sum, lane) => sum + lane) / (performance.now() - began)) * 1000;
}

const handler = createEndpointHandler({ services: [service({ name: "bench", handlers: { count } })], logger: () => {} });
http2.createServer(handler).listen(port, "127.0.0.1");
await patiently(() => post(admin, "deployments", { uri: `http://127.0.0.1:${port}` }));
await patiently(() => post(ingress, "bench/count", 0));
await stepsPerSecond(2);
console.log(await stepsPerSecond(seconds));
process.exit(0);
