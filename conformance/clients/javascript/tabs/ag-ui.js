// An AG-UI application, with `LangGraphAgent` as its agent.
import { LangGraphAgent } from "@ag-ui/langgraph";
import { Client } from "@langchain/langgraph-sdk";
import { connections } from "../page.js";
import { apiKey, apiUrl, assistantId, card, textOf } from "../support.js";

export async function open(thread) {
  const { callerOptions, cut } = connections();
  const client = new Client({ apiUrl, apiKey, callerOptions });
  const tab = { thread: thread ?? crypto.randomUUID(), close: cut, interrupts: [], cards: [], messages: [] };
  const options = { deploymentUrl: apiUrl, graphId: assistantId, threadId: tab.thread, emitInterruptOutcome: true };
  const agent = new LangGraphAgent({ ...options, client });

  async function run(parameters) {
    let failure;
    await agent.runAgent(parameters, { onRunErrorEvent: ({ event }) => void (failure = new Error(event.message)) });
    if (failure) throw failure;
    tab.interrupts = agent.pendingInterrupts;
    tab.cards = tab.interrupts.map(({ metadata }) => card({ value: metadata.langgraph.raw }));
    tab.messages = agent.messages.map(textOf);
  }

  const resolved = (payload, index) => ({ interruptId: tab.interrupts[index].id, status: "resolved", payload });
  const resume = (payloads) => run({ resume: payloads.map(resolved) });

  // It cannot join a stream. On a thread at rest, a run with nothing new gives it the messages or the interrupts.
  if (thread && (await client.threads.get(thread)).status !== "busy") await run();
  return Object.assign(tab, {
    say: (content) => (agent.addMessage({ id: crypto.randomUUID(), role: "user", content }), run()),
    answer: (text) => resume([text]),
    decide: (decision) => resume([{ decisions: [decision] }]),
    decideAll: (decisions) => resume(decisions.map((decision) => ({ decisions: [decision] }))),
    decideByName: (decision) => resume([{ [tab.interrupts[0].id]: { decisions: [decision] } }]),
    dismiss: () => run({ resume: tab.interrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" })) }),
  });
}

export const question = "plain";
