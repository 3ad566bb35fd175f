// A page built on React's `useStream`, and one that calls it as Agent Chat UI does.
import assert from "node:assert/strict";
import { useState } from "react";
import { connections, drawn, mount } from "../page.js";
import { apiKey, apiUrl, assistantId, card, textOf, until } from "../support.js";

async function page(useStream, options, thread) {
  const { callerOptions, cut } = connections();
  const tab = { thread };
  let ended = 0;
  const ending = { onFinish: () => ended++, onError: () => ended++ };
  const unmount = mount(() => {
    const [threadId, onThreadId] = useState(thread ?? null);
    tab.stream = useStream({ apiUrl, apiKey, assistantId, callerOptions, threadId, onThreadId, ...ending, ...options });
    // The hook asks for the stream modes of whatever a render reads.
    Object.assign(tab, { thread: threadId, messages: tab.stream.messages.map(textOf) });
    tab.interrupts = [tab.stream.interrupt ?? []].flat().filter((it) => it.value !== undefined);
    tab.cards = tab.interrupts.map(card);
    tab.onDraw?.(tab.messages);
    return null;
  });
  tab.submit = async (values, submitOptions) => {
    const before = ended;
    await tab.stream.submit(values, submitOptions);
    await until(() => ended > before);
    await drawn();
    await until(() => !tab.stream.isLoading);
    await drawn();
    if (tab.stream.error) throw tab.stream.error;
  };
  tab.close = () => (cut(), unmount());
  await until(() => !tab.stream.isThreadLoading);
  return tab;
}

const human = (content) => ({ id: crypto.randomUUID(), type: "human", content });

export function withUseStream(useStream, traits) {
  async function open(thread) {
    const tab = await page(useStream, { fetchStateHistory: true, reconnectOnMount: true }, thread);
    const resume = (resume) => tab.submit(undefined, { command: { resume } });
    return Object.assign(tab, {
      say: (text) => tab.submit({ messages: [{ type: "human", content: text }] }),
      sayInstead: (text) => tab.say(text),
      answer: resume,
      decide: (decision) => resume({ decisions: [decision] }),
      decideAll: (decisions) => resume({ decisions }),
      decideByName: (decision) => resume({ [tab.interrupts[0].id]: { decisions: [decision] } }),
    });
  }
  return { open, question: "plain", followsRun: true, ...traits };
}

export function withAgentChatUi(useStream) {
  const streaming = { streamMode: ["values"], streamSubgraphs: true, streamResumable: true };

  async function open(thread) {
    assert.ok((await fetch(`${apiUrl}/info`, { headers: { "X-Api-Key": apiKey } })).ok);
    const tab = await page(useStream, { fetchStateHistory: true, onCustomEvent: () => {} }, thread);
    const resume = (resume) => tab.submit({}, { command: { resume } });
    const before = (message) => tab.stream.getMessagesMetadata(message).firstSeenState.parent_checkpoint;
    return Object.assign(tab, {
      say: (text) => tab.submit({ messages: [human([{ type: "text", text }])] }, streaming),
      sayInstead(text) {
        const stub = ({ id, name }) => ({ type: "tool", tool_call_id: id, name, content: "Skipped" });
        return tab.submit({ messages: [...tab.stream.messages.at(-1).tool_calls.map(stub), human(text)] }, streaming);
      },
      answer: (message) => resume({ decisions: [{ type: "reject", message }] }),
      decide: (decision) => resume({ decisions: [decision] }),
      decideByName: (decision) => resume({ [tab.interrupts[0].id]: { decisions: [decision] } }),
      dismiss: () => tab.submit({}, { command: { goto: "__end__" } }),
      regenerate: () => tab.submit(undefined, { checkpoint: before(tab.stream.messages.at(-1)), ...streaming }),
      edit: (index, content) => {
        const checkpoint = before(tab.stream.messages.at(index));
        return tab.submit({ messages: [{ type: "human", content }] }, { checkpoint, ...streaming });
      },
      listed: () => tab.stream.client.threads.search({ metadata: { graph_id: assistantId }, limit: 100 }),
    });
  }
  return { open, question: "review", namesCheckpoint: true };
}
