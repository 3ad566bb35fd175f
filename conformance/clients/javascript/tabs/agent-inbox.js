// A page that calls the SDK as Agent Inbox does. That has no chat, so here the SDK also starts the threads.
import assert from "node:assert/strict";
import { Client } from "sdk-1.9";
import { connections } from "../page.js";
import { apiKey, apiUrl, assistantId, textOf } from "../support.js";

/** Agent Inbox takes an action's arguments from `arguments`, and its buttons from `allowed_decisions`. */
function card({ value }) {
  if (value.action_request) return { name: value.action_request.action, args: value.action_request.args };
  assert.deepEqual(value.review_configs[0].allowed_decisions, ["approve", "edit", "reject"]);
  return { name: value.action_requests[0].name, args: value.action_requests[0].arguments ?? {} };
}

function response({ type, message, edited_action: edited }) {
  if (type === "edit") return { type, args: { action: edited.name, args: edited.args } };
  return type === "approve" ? { type: "accept", args: null } : { type: "response", args: message };
}

export async function open(thread) {
  const { callerOptions, cut } = connections();
  const client = new Client({ apiUrl, apiKey, callerOptions });
  const tab = { thread: thread ?? (await client.threads.create()).thread_id, close: cut };
  const listed = (status) =>
    client.threads.search({ offset: 0, limit: 10, status, metadata: { graph_id: assistantId } });

  async function read() {
    const inInbox = (await listed("interrupted")).find((it) => it.thread_id === tab.thread);
    const found = inInbox ?? (await client.threads.get(tab.thread));
    tab.interrupts = inInbox ? Object.values(found.interrupts).map(([first]) => first) : [];
    Object.assign(tab, { cards: tab.interrupts.map(card), messages: (found.values?.messages ?? []).map(textOf) });
  }

  async function resume(resume) {
    const parts = client.runs.stream(tab.thread, assistantId, { command: { resume }, streamMode: "events" });
    const nodes = [];
    for await (const { event, data } of parts) {
      assert.notEqual(event, "error", JSON.stringify(data));
      if (data?.event === "on_chain_start") nodes.push(data.metadata.langgraph_node);
    }
    assert.ok(nodes.includes("tools"), "it shows which node is running");
    await read();
  }

  await read();
  return Object.assign(tab, {
    say: (content) =>
      client.runs.wait(tab.thread, assistantId, { input: { messages: [{ type: "human", content }] } }).then(read),
    answer: (args) => resume([{ type: "response", args }]),
    decide: (decision) => resume([response(decision)]),
    decideByName: (decision) => resume({ [tab.interrupts[0].id]: [response(decision)] }),
    dismiss: () => client.threads.updateState(tab.thread, { values: null, asNode: "__end__" }).then(read),
    listed: () => listed(undefined),
  });
}

export const question = "inbox";
