// A page built on assistant-ui's LangGraph runtime.
import { AssistantRuntimeProvider } from "@assistant-ui/core/react";
import * as langGraph from "@assistant-ui/react-langgraph";
import { Client } from "@langchain/langgraph-sdk";
import { createElement } from "react";
import { connections, drawn, mount } from "../page.js";
import { apiKey, apiUrl, assistantId, card, textOf, until } from "../support.js";

export async function open(thread) {
  const { callerOptions, cut } = connections();
  const client = new Client({ apiUrl, apiKey, callerOptions });
  const tab = { thread };
  let runtime,
    sendCommand,
    interrupt,
    ended = 0,
    isLoaded = !thread;

  const stream = langGraph.unstable_createLangGraphStream({ client, assistantId, onDisconnect: "continue" });
  const options = {
    async *stream(...given) {
      try {
        yield* await stream(...given);
      } finally {
        ended += 1;
      }
    },
    threadId: thread,
    unstable_threadListAdapter: {
      list: async () => ({ threads: [] }),
      fetch: async (id) => ({ status: "regular", remoteId: id, externalId: id }),
      generateTitle: async () => new ReadableStream({ start: (controller) => controller.close() }),
      async initialize() {
        tab.thread = (await client.threads.create()).thread_id;
        return { remoteId: tab.thread, externalId: tab.thread };
      },
    },
    async load(id) {
      const { values, tasks } = await client.threads.getState(id);
      isLoaded = true;
      return { messages: values.messages ?? [], interrupts: tasks.flatMap((task) => task.interrupts) };
    },
  };

  function Thread() {
    sendCommand = langGraph.useLangGraphSendCommand();
    interrupt = langGraph.useLangGraphInterruptState();
    return null;
  }

  const unmount = mount(() => {
    runtime = langGraph.useLangGraphRuntime(options);
    return createElement(AssistantRuntimeProvider, { runtime }, createElement(Thread));
  });

  async function settled() {
    await drawn();
    await until(() => !runtime.thread.getState().isRunning && !runtime.thread.getState().isLoading);
    await drawn();
    tab.cards = interrupt ? [card(interrupt)] : []; // The runtime keeps only the first.
    tab.messages = runtime.thread.getState().messages.map(textOf);
  }

  async function say(text) {
    const before = ended;
    runtime.thread.append(text);
    await until(() => ended > before);
    await settled();
  }

  const resume = (resume) => sendCommand({ resume }).then(settled);

  await until(() => sendCommand);
  await until(() => isLoaded);
  runtime.thread.subscribe(() => tab.onDraw?.(runtime.thread.getState().messages.map(textOf)));
  await settled();
  return Object.assign(tab, {
    say,
    answer: resume,
    decide: (decision) => resume({ decisions: [decision] }),
    decideByName: (decision) => resume({ [interrupt.id]: { decisions: [decision] } }),
    close: () => (cut(), unmount()),
  });
}

export const question = "plain";
