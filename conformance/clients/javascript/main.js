// Runs the scenarios for each client that SETTINGS names, and prints a line for each client that passes.
import "./page.js";
import { dropsCutReply } from "./kills.js";
import { always, extra, longer } from "./scenarios.js";
import { clients, short } from "./support.js";
import { withAgentChatUi, withUseStream } from "./tabs/use-stream.js";

const hookOf = async (sdk) => (await import(`${sdk}/react`)).useStream;
const FRONT_ENDS = {
  "useStream-1.8": async () => withUseStream(await hookOf("sdk-1.8"), { namesCheckpoint: true }),
  "useStream-1.17": async () => withUseStream(await hookOf("@langchain/langgraph-sdk")),
  "agent-chat-ui": async () => withAgentChatUi(await hookOf("sdk-1.8")),
  "agent-inbox": () => import("./tabs/agent-inbox.js"),
  "ag-ui": () => import("./tabs/ag-ui.js"),
  "assistant-ui": () => import("./tabs/assistant-ui.js"),
};
const REJOINING = ["useStream-1.8", "useStream-1.17", "assistant-ui"];

async function attempt(client, name, scenario) {
  try {
    await scenario(crypto.randomUUID());
  } catch (error) {
    console.error(`FAILED ${client}: ${name}:`, error);
    process.exitCode = 1;
  }
}

async function drive(name) {
  if (name === "retries") {
    const scenarios = Object.entries((await import("./retries.js")).scenarios);
    await Promise.all(scenarios.map((scenario) => attempt(name, ...scenario)));
    return scenarios.length;
  }
  if (name === "kills") {
    for (const it of REJOINING) await attempt(it, "a kill", async (id) => dropsCutReply(await FRONT_ENDS[it](), id));
    return REJOINING.length;
  }
  const client = await FRONT_ENDS[name]();
  const tab = await client.open();
  const offered = Object.entries(extra).filter(([method]) => method in tab);
  const scenarios = [...Object.entries(always), ...(short ? [] : [...Object.entries(longer), ...offered])];
  for (const [title, scenario] of scenarios) await attempt(name, title, (order) => scenario(client, order));
  return scenarios.length;
}

for (const name of clients) {
  const count = await drive(name);
  if (!process.exitCode) console.log(`${name}: ${count} scenarios`);
}
process.exit();
