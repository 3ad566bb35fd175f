// A server that is killed in mid-reply, when its last tokens have been shown and not stored.
import assert from "node:assert/strict";
import { kill, signal, until } from "./support.js";

const words = (name, count) => Array.from({ length: count }, (_, at) => `${name}-0${at} `).join("");
let kills = 0;

/** Holds each request until the server is back, as a load balancer would. SDK 1.8 gives up on a refused connection. */
function balanced(fetch) {
  const unlessRefused = (error) => (error.cause?.code === "ECONNREFUSED" ? undefined : Promise.reject(error));
  return (...given) => until(() => fetch(...given).catch(unlessRefused));
}

export async function dropsCutReply(client, id) {
  if (!kills) globalThis.fetch = balanced(fetch);
  const tab = await client.open();
  const request = `Stall ${id}`;
  const drawings = [];
  tab.onDraw = (messages) => drawings.push(messages.slice(1).join("|"));
  const shown = (text) => until(() => drawings.some((it) => it.includes(text)));

  const saying = tab.say(request);
  await shown("old-01");
  await signal(`reading ${kills}`);
  await shown("old-05");
  await kill();
  await shown("new-02");
  await signal(`drawn after ${++kills}`);
  await saying;

  const isWhole = (it) => words("old", 9).startsWith(it) || words("new", 9).startsWith(it);
  assert.deepEqual(drawings.filter((it) => !isWhole(it)), []);
  assert.deepEqual(tab.messages, [request, words("new", 9)]);
}
