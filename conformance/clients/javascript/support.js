// The server's address, the stand-in service, and waiting.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

export const { apiUrl, apiKey, service, clients, short } = JSON.parse(process.env.SETTINGS);
assert.ok(apiUrl, "Without an address the SDK would use its default one.");
export const assistantId = "desk";

async function ask(verb, fields) {
  const body = JSON.stringify({ account: service.account, ...fields });
  return (await fetch(`${service.url}/${verb}`, { method: "POST", body })).json();
}

export const signal = (name) => ask("signal", { name });
export const kill = () => ask("send", { what: "kill", key: null, arguments: {}, dedupe: false });
export const signalled = async (name) => assert.ok(await ask("wait", { name }), `nobody signalled ${name}`);

/** The arguments of every request that reached the service with this order or recipient. */
export async function received(name) {
  const sent = (await ask("log")).map((request) => request.arguments);
  return sent.filter(({ order, to }) => (order ?? to) === name);
}

export async function until(condition) {
  const deadline = Date.now() + 40_000;
  for (;;) {
    const result = await condition();
    if (result) return result;
    assert.ok(Date.now() < deadline, `it never came true: ${condition}`);
    await sleep(20);
  }
}

/** Calls the server's own routes, as a back end would. */
export async function v1(path, body) {
  const headers = { "X-Api-Key": apiKey, "Content-Type": "application/json" };
  const reply = await fetch(`${apiUrl}/v1/${path}`, {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
  });
  assert.ok(reply.ok, `${path} gave ${reply.status}`);
  return body ?? reply.json();
}

/** What a front end draws for an interrupt: an action with its arguments, or a question. */
export function card({ value }) {
  const [action] = value.action_requests ?? [];
  return action ? { name: action.name, args: action.args } : { name: value, args: {} };
}

export const textOf = ({ content }) =>
  typeof content === "string" ? content : (content ?? []).map((part) => part.text ?? "").join("");
