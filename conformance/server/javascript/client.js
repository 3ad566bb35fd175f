// Streams a run, approves it, and rejoins streams that were dropped. Takes the server's address and a key.
import assert from "node:assert/strict";
import net from "node:net";
import { Client } from "@langchain/langgraph-sdk";

const [apiUrl, apiKey] = process.argv.slice(2);
const client = new Client({ apiUrl, apiKey });
const input = { messages: [{ role: "user", content: "Refund order A1" }] };
const approve = { decisions: [{ type: "approve" }] };
const streamMode = ["values", "updates", "messages-tuple", "custom"];

async function all(stream) {
  const parts = [];
  for await (const part of stream) parts.push(part);
  return parts;
}

// A run streams up to its approval.
const { thread_id: thread } = await client.threads.create();
const asked = await all(client.runs.stream(thread, "agent", { input, streamMode }));
assert.deepEqual(new Set(asked.map((part) => part.event)), new Set(["metadata", "values", "updates", "messages"]));
const [interrupt] = asked.at(-1).data.__interrupt__;
assert.deepEqual(interrupt.value.action_requests[0].args, { order: "A1", cents: 12000 });
assert.deepEqual(interrupt.value.review_configs[0].allowed_decisions, ["approve", "reject"]);
assert.equal((await client.threads.get(thread)).status, "interrupted");

// It is approved, and the reader leaves in mid-stream and comes back.
const command = { resume: { [interrupt.id]: approve } };
const leaving = new AbortController();
const before = [];
let run;
const options = { command, streamMode, signal: leaving.signal, onRunCreated: ({ run_id }) => (run = run_id) };
for await (const part of client.runs.stream(thread, "agent", options)) {
  before.push(part);
  if (part.event === "custom" && part.data === 5) break;
}
leaving.abort();
const after = await all(client.runs.joinStream(thread, run, { lastEventId: before.at(-1).id }));
assert.deepEqual([...before, ...after], await all(client.runs.joinStream(thread, run, { lastEventId: "-1" })));
const counted = (parts) => parts.filter((part) => part.event === "custom").map((part) => part.data);
const everyNumber = [...Array(20).keys()];
assert.deepEqual(counted([...before, ...after]), everyNumber);
assert.equal(after.at(-1).data.messages.at(-1).content, "Done");
assert.equal((await client.runs.get(thread, run)).status, "success");

// The same approval again is refused.
await assert.rejects(client.runs.wait(thread, "agent", { command }), { status: 409 });

// The connection itself is cut, and the client rejoins by itself.
let cuts = 0;
const { hostname, port } = new URL(apiUrl);
const relay = net.createServer((near) => {
  const far = net.connect(port, hostname);
  near.on("error", () => {}).on("close", () => far.destroy()).pipe(far);
  far.on("error", () => {}).on("end", () => near.end());
  far.on("data", (chunk) => {
    if (cuts === 0 && chunk.includes("data: 7\r\n")) {
      cuts += 1;
      near.destroy();
    } else near.write(chunk);
  });
});
await new Promise((listening) => relay.listen(0, "127.0.0.1", listening));
const relayed = new Client({ apiUrl: `http://127.0.0.1:${relay.address().port}`, apiKey });
const other = (await client.threads.create()).thread_id;
const whole = await all(relayed.runs.stream(other, "counter", { input, streamMode, streamResumable: true }));
assert.equal(cuts, 1);
assert.deepEqual(counted(whole), everyNumber);

console.log(`${before.length} parts before the drop and ${after.length} after it; a cut connection was rejoined`);
process.exit(0);
