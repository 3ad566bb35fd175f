// The SDK behind a gateway that passes a request for a run on, and then answers 502.
import assert from "node:assert/strict";
import http from "node:http";
import { buffer } from "node:stream/consumers";
import { Client as Latest } from "@langchain/langgraph-sdk";
import { Client as Old } from "sdk-1.8";
import { apiKey, apiUrl, assistantId, received } from "./support.js";

async function startGateway() {
  const gateway = { posts: 0, fails: true };
  const server = http.createServer(async (request, response) => {
    const { method, headers } = request;
    const answer = await new Promise((resolve) =>
      request.pipe(http.request(apiUrl + request.url, { method, headers }, resolve)),
    );
    const body = await buffer(answer);
    const isLost = method === "POST" && request.url.includes("/runs") && gateway.fails && ++gateway.posts === 1;
    isLost ? response.writeHead(502).end() : response.writeHead(answer.statusCode, answer.headers).end(body);
  });
  await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
  return Object.assign(gateway, { url: `http://127.0.0.1:${server.address().port}` });
}

/** The hook that docs/serve/frontends.md gives. It runs once for a call, however often that is sent. */
const onRequest = (url, init) => ({ ...init, headers: { ...init.headers, "Idempotency-Key": crypto.randomUUID() } });

async function streamed(client, thread, payload) {
  let values;
  for await (const { event, data } of client.runs.stream(thread, assistantId, payload))
    if (event === "values") values = data;
  return values;
}

/** Sends one message, and returns how often the SDK posted it, how many mails went, and whether it got the reply. */
async function send(Client, to, { message, stateless, ...options } = {}) {
  const gateway = await startGateway();
  const client = new Client({ apiUrl: gateway.url, apiKey, ...options });
  const thread = stateless ? null : (await client.threads.create()).thread_id;
  const input = { messages: [{ type: "human", content: `mail ${to}`, ...message }] };
  const reply = await streamed(client, thread, { input }).then(
    (values) => values.messages.at(-1).content.slice(0, 4),
    (error) => error.status,
  );
  if (message) assert.equal((await client.runs.list(thread)).length, 1); // Its id alone would hide a second run's mail.
  return { posts: gateway.posts, mails: (await received(to)).length, reply };
}

const ONCE = { posts: 2, mails: 1, reply: "Done" };

export const scenarios = {
  async "1.17 does not send again"(to) {
    assert.deepEqual(await send(Latest, to), { posts: 1, mails: 1, reply: 502 });
  },
  async "1.8 sends again, and with nothing to know the repeat by it is a second run"(to) {
    assert.deepEqual(await send(Old, to), { ...ONCE, mails: 2 });
  },
  async "1.8 with an Idempotency-Key"(to) {
    assert.deepEqual(await send(Old, to, { onRequest }), ONCE);
  },
  async "1.8 with an Idempotency-Key and no thread"(to) {
    assert.deepEqual(await send(Old, to, { onRequest, stateless: true }), ONCE);
  },
  async "1.8 with an id on its message"(to) {
    assert.deepEqual(await send(Old, to, { message: { id: crypto.randomUUID() } }), ONCE);
  },
  async "1.8 with no retries"(to) {
    assert.deepEqual(await send(Old, to, { callerOptions: { maxRetries: 0 } }), { posts: 1, mails: 1, reply: 502 });
  },
  async "1.8 repeats a bare approval, which does not approve the next action"(order) {
    const gateway = Object.assign(await startGateway(), { fails: false });
    const client = new Old({ apiUrl: gateway.url, apiKey });
    const thread = (await client.threads.create()).thread_id;
    const content = `refund ${order} 50 then refund ${order} 9000`;
    await streamed(client, thread, { input: { messages: [{ type: "human", content }] } });
    gateway.fails = true;
    const command = { resume: { decisions: [{ type: "approve" }] } };
    await assert.rejects(streamed(client, thread, { command }), { status: 409 });
    assert.deepEqual([gateway.posts, await received(order)], [2, [{ order, cents: 50 }]]);
  },
};
